"""Finds the square in each frame with an ONNX model, and passes on the frame and the result."""

import argparse
import tempfile

import onnx.parser
import onnxruntime

import tensorlend as tl

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
locate (uint8[1080, 1920, 3] frame) => (int64[2] corner)
<int64[2] across = {1, 2}, int64[1] down = {0}, int64[1] colours = {1}>
{
    pixels = Cast<to = 1>(frame)
    rows = ReduceSum<keepdims = 0>(pixels, across)
    stripes = ReduceSum<keepdims = 0>(pixels, down)
    columns = ReduceSum<keepdims = 0>(stripes, colours)
    row = ArgMax(rows)
    column = ArgMax(columns)
    corner = Concat<axis = 0>(row, column)
}
"""


def load_model(client: tl.Client, device: str) -> onnxruntime.InferenceSession:
    """Returns a session over shared memory, which stays valid if the daemon restarts."""
    if device != "cpu":
        onnxruntime.preload_dlls()  # CUDA and cuDNN, from their Python packages.
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(onnx.parser.parse_model(MODEL), file.name)
        ref = client.put_model(file.name, device=device, scoped=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return client.session(ref, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="where the model runs")
    device = parser.parse_args().device

    with tl.connect(name="worker", timeout=60) as client:
        session = load_model(client, device)
        # Workers share the frames, and a slow or dead one never holds the producer back.
        frames = client.receiver("frames", group="workers", overflow="drop_oldest")
        results = client.sender("results", device="cpu")
        copied_to_load = client.copied_bytes
        while True:
            try:
                frame = frames.recv()
                corner = client.run(session, frame)["corner"]
                copied = frame.meta["copied"] + client.copied_bytes - copied_to_load
                results.send({"frame": frame, "corner": corner}, frame.meta | {"copied": copied})
            except ConnectionError as error:  # The next call reconnects.
                print(error)


if __name__ == "__main__":
    main()
