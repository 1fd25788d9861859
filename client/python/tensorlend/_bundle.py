"""Bundle: named tensors that are published as one value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex

from tensorlend import _core, _files
from tensorlend._errors import NotFoundError
from tensorlend._tensor import Tensor
from tensorlend._value import Value

if TYPE_CHECKING:
    import numpy.typing as npt
    import onnxruntime
    import torch


class Bundle(Mapping[str, Tensor], Value):
    """An ordered, read-only mapping of names to tensors. An int selects by position.

    A bundle made from a list has the names "0", "1" and so on.
    """

    __module__ = "tensorlend"

    def __init__(self, members: Mapping[str, Tensor]) -> None:
        self._members = dict(members)
        self._ordered = tuple(self._members.values())
        self._ref = ""
        self._meta = ""

    @classmethod
    def _of(cls, members: Mapping[str, Tensor], ref: str, meta: str) -> Bundle:
        """Returns the bundle of a value with that ref and JSON metadata."""
        bundle = cls(members)
        bundle._ref, bundle._meta = ref, meta
        return bundle

    def _count_copy(self, nbytes: int) -> None:
        for tensor in self._ordered[:1]:
            tensor._count_copy(nbytes)

    def __getitem__(self, key: str | SupportsIndex) -> Tensor:
        try:
            return (
                self._members[key] if isinstance(key, str) else self._ordered[operator.index(key)]
            )
        except (LookupError, TypeError):
            unsupported = self.meta.get("unsupported_outputs")
            if isinstance(unsupported, dict) and str(key) in unsupported:
                problem = f"The output {key!r} is unsupported: it is {unsupported[str(key)]}."
                raise NotFoundError(problem) from None
            raise NotFoundError(f"{self!r} has no member {key!r}.") from None

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._ordered)

    def to(self, device: object) -> Bundle:
        """Returns a bundle of each member's Tensor.to(device)."""
        moved = {name: tensor.to(device) for name, tensor in self._members.items()}
        return Bundle._of(moved, self._ref, self._meta)

    def release_after(self, stream: object) -> None:
        """Calls each member's Tensor.release_after(stream)."""
        for tensor in self._ordered:
            tensor.release_after(stream)

    def numpy(self) -> dict[str, npt.NDArray[Any]]:
        """Returns each member's Tensor.numpy()."""
        return {name: tensor.numpy() for name, tensor in self._members.items()}

    def torch(self) -> dict[str, torch.Tensor]:
        """Returns each member's Tensor.torch()."""
        return {name: tensor.torch() for name, tensor in self._members.items()}

    def ortvalues(self) -> dict[str, onnxruntime.OrtValue]:
        """Returns each member's Tensor.ortvalue(): a feed for run_with_ort_values."""
        return {name: tensor.ortvalue() for name, tensor in self._members.items()}

    def to_dlpacks(
        self, convert: Callable[[Any], Any] | None = None, *, bool_as_uint8: bool = False
    ) -> list[Any]:
        """Returns each member's legacy capsule, or what `convert` makes of it, in order."""
        capsules = (tensor.to_dlpack(bool_as_uint8) for tensor in self._ordered)
        return list(capsules if convert is None else map(convert, capsules))

    def save(self, path: _files.Path) -> None:
        """Writes a .safetensors or .npz file, atomically. Only safetensors keeps the metadata."""
        _core.save_bundle(self._members, self._meta, _files.encode_path(path))

    def __repr__(self) -> str:
        shown = 8
        names = [repr(name) for name, _ in zip(self._members, range(shown), strict=False)]
        if len(self) > shown:
            names.append(f"and {len(self) - shown} more")
        return f"<tensorlend.Bundle of {', '.join(names) or 'nothing'}>"
