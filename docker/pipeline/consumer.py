"""Checks each result against the producer's own pixels, and prints every tenth."""

import itertools

import tensorlend as tl


def main() -> None:
    with tl.connect(name="consumer", timeout=60) as client, client.receiver("results") as results:
        for count in itertools.count():
            try:
                result = results.recv()
            except ConnectionError as error:  # The next call reconnects.
                print(error)
                continue
            index, (row, column) = result.meta["index"], result["corner"].numpy()
            if result["frame"].numpy()[row : row + 64, column : column + 64].min() != 255:
                raise SystemExit(f"frame {index}: there is no square at ({row}, {column})")
            if count % 10 == 0:
                copied = result.meta["copied"] + client.copied_bytes
                print(f"frame {index}: square at ({row}, {column}), {copied} bytes copied so far")


if __name__ == "__main__":
    main()
