"""Sends Tensors and Bundles through multiprocessing as unnamed refs, redeemed by take."""

from __future__ import annotations

import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

from tensorlend._bundle import Bundle
from tensorlend._client import Client, Mode
from tensorlend._tensor import Tensor

# By address; "" is the default socket.
_clients: dict[str, Client] = {}


def _client(address: str) -> Client:
    return _clients.get(address) or _clients.setdefault(address, Client(address))


def forget(address: str) -> None:
    """Drops the connection to a daemon that has stopped."""
    _clients.pop(address, None)


def _redeem(address: str, ticket: str, mode: Mode, ref: str) -> Tensor | Bundle:
    value: Tensor | Bundle = _client(address).take(ticket, mode=mode)
    # The ticket is spent, so the value goes by the ref that it had for the sender.
    if isinstance(value, Tensor):
        return value._with_ref(ref)
    value._ref = ref
    return value


def _reduce(
    value: Tensor | Bundle,
) -> tuple[Callable[..., Tensor | Bundle], tuple[str, str, Mode, str]]:
    tensors = [value] if isinstance(value, Tensor) else list(value.values())
    shared = [tensor for tensor in tensors if tensor._address]
    address = shared[0]._address if shared else None
    client = _client(address or os.environ.get("TENSORLEND_ADDRESS", ""))
    mutable = any(tensor._mutable for tensor in shared)
    mode: Mode = "r+" if mutable and not any(tensor.readonly for tensor in shared) else "r"
    ticket = client.put(value, meta=value.meta or None, mutable=mutable)
    return _redeem, (client.address, ticket, mode, value._ref)


def register() -> None:
    ForkingPickler.register(Tensor, _reduce)
    ForkingPickler.register(Bundle, _reduce)
