"""Turns a descriptor from gRPC into a DLPack tensor over shared memory, with no native extension.

Usage: zero_copy.py unix:///PATH
"""

import sys

import grpc
import numpy as np

from tensorlend import rpc
from tensorlend.v1 import service_pb2_grpc, store_pb2

address = sys.argv[1]

with rpc.Session(address, name="producer") as producer:
    buffer = producer.empty((1080, 1920, 3), "uint8")  # Shared memory: fill it in place.
    buffer.numpy()[:] = 7
    producer.put(buffer, "frame", meta={"camera": 1})

with grpc.insecure_channel(address) as channel, rpc.Session(address, name="consumer") as session:
    stub = service_pb2_grpc.TensorServiceStub(channel)
    # With a session, the response says where the bytes are instead of carrying them.
    value = stub.Get(store_pb2.GetRequest(key="frame", session=session.id)).value
    frame = session.view(value)  # session.get("frame") does both steps.
    array = np.from_dlpack(frame)  # Or torch.from_dlpack, or jax.numpy.from_dlpack.
    stub.Delete(store_pb2.DeleteRequest(key="frame"))

# The array outlives the value and the session.
print(frame.meta, array.shape, array.mean())
