"""What the calls return: tensors and bundles."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from tensorlend import _dlpack, _meta
from tensorlend._errors import ExportError, InvalidArgumentError
from tensorlend._names import DType
from tensorlend.rpc import _dtypes
from tensorlend.v1 import tensor_pb2

if TYPE_CHECKING:
    from tensorlend.rpc._link import Lease

Bytes = npt.NDArray[np.uint8]

# Where DLDataType.code is in a capsule's struct, by the capsule's name.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Range:
    """Memory as NumPy takes it. Every array made from this keeps `owner` alive."""

    def __init__(self, owner: object, address: int, size: int, readonly: bool) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, readonly),
        }


def bytes_at(owner: object, address: int, size: int, *, readonly: bool) -> Bytes:
    return np.asarray(_Range(owner, address, size, readonly))


class Tensor:
    """A tensor in CPU memory. Its bytes stay valid while it, or any array made from it, is alive.

    Attributes:
        ref: That of the value that this came from. None for a buffer or a bundle's member.
        meta: The value's metadata.
    """

    __module__ = "tensorlend.rpc"

    def __init__(self, spec: tensor_pb2.Tensor, data: Bytes, lease: Lease | None = None) -> None:
        self.dtype = DType(_dtypes.name(spec.dtype))
        self.shape = tuple(spec.shape)
        self.ref: str | None = None
        self.meta: dict[str, Any] = {}
        self._data = data
        self._lease = lease
        self._byte_offset = spec.byte_offset

    @property
    def nbytes(self) -> int:
        return self._data.size

    @property
    def readonly(self) -> bool:
        return not self._data.flags.writeable

    def data_ptr(self) -> int:
        return self._data.ctypes.data

    def raw(self) -> Bytes:
        """Returns a flat uint8 array over the same bytes."""
        return self._data.view()

    def numpy(self) -> npt.NDArray[Any]:
        """Returns an array over the same bytes. bfloat16 and float8 need ml_dtypes."""
        if _dtypes.bits(self.dtype) < 8:
            raise InvalidArgumentError(f"NumPy cannot view packed {self.dtype}. Use raw().")
        return self._data.view(_dtypes.to_numpy(str(self.dtype))).reshape(self.shape)

    def __array__(
        self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
    ) -> npt.NDArray[Any]:
        if copy is None:
            return np.asarray(self.numpy(), dtype)
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU_DEVICE

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the tensor as the Python array API specifies."""
        if stream is not None or (dl_device is not None and tuple(dl_device) != _dlpack.CPU_DEVICE):
            raise ExportError("The tensor is on the CPU, so it takes no stream or other device.")
        if _dtypes.bits(self.dtype) < 8:
            raise ExportError(f"Packed {self.dtype} cannot be exported. Use raw().")
        # NumPy makes the capsule: a deleter written in Python would crash during shutdown.
        data = self._data
        options: dict[str, Any] = {}
        if max_version and max_version[0] >= 1 and np.lib.NumpyVersion(np.__version__) >= "2.1.0":
            options = {"max_version": max_version, "copy": copy}
        elif copy:
            data = data.copy()
        else:
            # A legacy capsule has no read-only flag. The mapping still refuses writes.
            data = bytes_at(data, self.data_ptr(), data.size, readonly=False)
        array = data.view(_dtypes.stand_in(str(self.dtype))).reshape(self.shape)
        capsule = array.__dlpack__(**options)
        if code := _dtypes.DLPACK_CODES.get(self.dtype):
            name = _capsule_name(capsule)
            field = _capsule_pointer(capsule, name) + _CODE_OFFSETS[name]
            ctypes.c_uint8.from_address(field).value = code
        return capsule

    def __reduce__(self) -> Any:
        raise InvalidArgumentError("Pickle a Tensor's ref, or a copy such as numpy.array(tensor).")

    def __repr__(self) -> str:
        access = "read-only" if self.readonly else "writable"
        return f"<tensorlend.rpc.Tensor {self.dtype} {list(self.shape)}, {access}>"


class Bundle(dict[str, Tensor]):
    """Tensors by name, with their value's `ref` and `meta`."""

    __module__ = "tensorlend.rpc"
    ref: str | None
    meta: dict[str, Any]

    def numpy(self) -> dict[str, npt.NDArray[Any]]:
        return {name: tensor.numpy() for name, tensor in self.items()}


def assemble(value: tensor_pb2.Value, tensors: Sequence[Tensor]) -> Tensor | Bundle:
    names = [spec.name for spec in value.tensors]
    result = Bundle(zip(names, tensors, strict=True)) if value.bundle else tensors[0]
    result.ref = value.ref or None
    result.meta = _meta.decode(value.meta)
    return result


def size_of(spec: tensor_pb2.Tensor) -> int:
    return _dtypes.nbytes(_dtypes.name(spec.dtype), spec.shape)
