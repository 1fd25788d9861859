"""Moves tensors by copy, with the generated stubs and default channel options.

Usage: by_copy.py ADDRESS
"""

import sys

import grpc
import numpy as np

from tensorlend import rpc
from tensorlend.v1 import service_pb2_grpc, store_pb2, tensor_pb2

with grpc.insecure_channel(sys.argv[1]) as channel:
    stub = service_pb2_grpc.TensorServiceStub(channel)

    # Up to 4 MB, a tensor travels inside one call.
    small = np.arange(6, dtype=np.float32).reshape(2, 3)
    sent = tensor_pb2.Tensor(dtype=tensor_pb2.DATA_TYPE_FLOAT32, shape=small.shape)
    sent.data = small.tobytes()
    stub.Put(store_pb2.PutRequest(name="small", tensors=[sent]))
    [got] = stub.Get(store_pb2.GetRequest(key="small")).value.tensors
    print(np.frombuffer(got.data, np.float32).reshape(got.shape).tolist())

    # rpc.put and rpc.get make those calls for you, and stream what is larger.
    rpc.put(stub, np.full((1080, 1920, 3), 7, np.uint8), "frame", meta={"camera": 1})
    frame = rpc.get(stub, "frame")
    print(frame.meta, frame.shape, frame.numpy().mean())
    print(rpc.names(stub))
