"""Draws 1080p frames of a moving square straight into shared memory, ten a second."""

import itertools
import time

import tensorlend as tl

HEIGHT, WIDTH, SIDE = 1080, 1920, 64


def main() -> None:
    with tl.connect(name="producer", timeout=60) as client, client.sender("frames") as frames:
        for index in itertools.count():
            row, column = 7 * index % (HEIGHT - SIDE), 13 * index % (WIDTH - SIDE)
            try:
                frame = frames.empty((HEIGHT, WIDTH, 3), "uint8")
                frame.numpy()[:] = 0
                frame.numpy()[row : row + SIDE, column : column + SIDE] = 255
                frames.send(frame, meta={"index": index, "copied": client.copied_bytes})
            except ConnectionError as error:  # The next call reconnects.
                print(error)
            time.sleep(0.1)


if __name__ == "__main__":
    main()
