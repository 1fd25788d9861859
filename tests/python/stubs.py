"""Python stubs, generated from the .proto files as a user would."""

import importlib
import tempfile
from pathlib import Path

from grpc_tools import protoc
from support import ROOT

import tensorlend

_directory = tempfile.TemporaryDirectory()
_protos = [str(path) for path in (ROOT / "proto/tensorlend/v1").glob("*.proto")]
_outputs = [f"--{kind}_out={_directory.name}" for kind in ("python", "grpc_python")]
assert protoc.main(["protoc", f"-I{ROOT / 'proto'}", *_outputs, *_protos]) == 0
tensorlend.__path__.append(str(Path(_directory.name, "tensorlend")))

tensor = importlib.import_module("tensorlend.v1.tensor_pb2")
store = importlib.import_module("tensorlend.v1.store_pb2")
local = importlib.import_module("tensorlend.v1.local_pb2")
service = importlib.import_module("tensorlend.v1.service_pb2_grpc")


def uint8(size, **fields):
    return tensor.Tensor(dtype=tensor.DATA_TYPE_UINT8, shape=[size], **fields)
