"""Client: the calls to a daemon."""

from __future__ import annotations

import builtins
import os
import weakref
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, Self

from tensorlend import _core, _files, _local_run, _meta, _models, _progress, _sources
from tensorlend._bundle import Bundle
from tensorlend._channels import Overflow, Receiver, Sender
from tensorlend._errors import InvalidArgumentError, UnsupportedTypeError
from tensorlend._names import Shape, device_name, optional_device
from tensorlend._tensor import Tensor

if TYPE_CHECKING:
    import onnxruntime

Mode = Literal["r", "c", "r+"]


def _ref_of(value: str | Tensor | Bundle | None) -> str | None:
    if not isinstance(value, Tensor | Bundle):
        return value
    if value.ref is None:
        raise InvalidArgumentError(f"newer_than needs a ref, and {value!r} has none.")
    return value.ref


class Client:
    """A connection to a daemon, from connect(). Thread-safe, and usable after fork().

    Times are in seconds, and None is for ever. Waits release the GIL and answer Ctrl-C. If the
    daemon dies, calls in progress raise ConnectionError and the next call reconnects.

    A client of "host:port" copies every tensor, and is not usable after fork().
    """

    __module__ = "tensorlend"

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        name: str | None = None,
        timeout: float | None = 10,
        *,
        token: str | None = None,
        tls: bool | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        client_cert: str | os.PathLike[str] | None = None,
        client_key: str | os.PathLike[str] | None = None,
        tls_server_name: str | None = None,
    ) -> None:
        if isinstance(address, os.PathLike):
            address = os.path.abspath(address)
        ca, cert, key = (
            os.fspath(path) if isinstance(path, os.PathLike) else path
            for path in (tls_ca, client_cert, client_key)
        )
        if not isinstance(tls, bool | None):
            raise UnsupportedTypeError(f"tls must be a bool or None, not {type(tls).__name__}.")
        self._native = _core.connect(
            address, name, timeout, token, tls, ca, cert, key, tls_server_name
        )
        self._copied_by_frameworks = 0
        self._receivers: weakref.WeakSet[Receiver] = weakref.WeakSet()

    @property
    def address(self) -> str:
        return self._native.address

    @property
    def copied_bytes(self) -> int:
        """The bytes that tensorlend has copied for this client and its tensors."""
        return self._native.copied_bytes + self._copied_by_frameworks

    def _count_copy(self, nbytes: int) -> None:
        self._copied_by_frameworks += nbytes

    def put(
        self,
        value: object,
        name: str | None = None,
        *,
        device: object = None,
        meta: Mapping[str, Any] | None = None,
        ttl: float | EllipsisType | None = ...,
        scoped: bool = False,
        mutable: bool = False,
        timeout: float | None = 0,
        stream: object = None,
    ) -> str:
        """Publishes a tensor, or a dict or list of them, and returns the value's ref.

        A private array is copied once. A buffer from empty(), or what get() returned, is not.

        Args:
            name: Replaces, atomically, a value that has this name.
            device: Where to keep it. By default, where it is.
            meta: A small dict that JSON can hold.
            ttl: When the ref and name expire. By default, never if named, else in 10 minutes.
            scoped: Delete the value when this client closes or its process ends.
            mutable: Allow get(mode="r+"). Nothing synchronises the writers and readers.
            timeout: How long to wait for memory before raising MemoryError.
            stream: The only CUDA stream with work that writes the value. By default, put waits
                for all that the process has queued on its GPU.
        """
        target = optional_device(device)
        tensors, text, queue = _sources.prepare(value, meta, stream, self._count_copy)
        return self._native.put(
            tensors, name, target, text, ttl, bool(scoped), bool(mutable), timeout, queue, 0
        )

    def put_file(
        self,
        path: _files.Path,
        name: str | None = None,
        *,
        device: object = None,
        meta: Mapping[str, Any] | None = None,
        ttl: float | EllipsisType | None = ...,
        scoped: bool = False,
        mutable: bool = False,
        timeout: float | None = 0,
        progress: bool | _progress.Progress | None = None,
    ) -> str:
        """Reads a safetensors, .npy or .npz file into shared memory, and publishes it as put does.

        Args:
            path: The file, a sharded model's index, or a folder that has one index or one file.
            meta: Added to the file's own metadata, and wins over it.
            progress: Whether to draw a bar on stderr; by default, only if that is a terminal.
                Or a function to call with the bytes done and the bytes in all.
        """
        file, text, target = _files.encode_path(path), _meta.encode(meta), optional_device(device)
        options = name, target, text, ttl, bool(scoped), bool(mutable), timeout
        with _progress.reporter(progress, file) as report:
            return _core.put_file(self._native, file, *options, report)

    def _fetch(
        self,
        key: str,
        mode: Mode,
        device: object,
        newer_than: str | Tensor | Bundle | None,
        timeout: float | None,
        take: bool,
    ) -> Tensor | Bundle:
        # No helper is called for a default: a get takes only a few microseconds.
        target = None if device is None else device_name(device)
        after = None if newer_than is None else _ref_of(newer_than)
        return self._native.fetch(key, mode, target, after, timeout, take)

    # The result is Any, not `Tensor | Bundle`: the caller knows which it put.
    def get(
        self,
        name_or_ref: str,
        *,
        mode: Mode = "r",
        device: object = None,
        newer_than: str | Tensor | Bundle | None = None,
        timeout: float | None = 0,
    ) -> Any:
        """Returns a Tensor or a Bundle, as it was put.

        Args:
            mode: "r" for a read-only view, "c" for a private writable copy, or "r+" to write to
                the shared bytes of a mutable value.
            device: Where to have it. By default, where it is.
            newer_than: A ref, or a value that has one. Only a later value will do.
            timeout: How long to wait for the name to have a value that will do. Another daemon's
                ref is pulled: within this time or, with 0, for as long as its bytes keep coming.

        Raises:
            KeyError: There is no such value, and no waiting for it.
            TimeoutError: No value that will do was published in time.
        """
        return self._fetch(name_or_ref, mode, device, newer_than, timeout, False)

    def take(
        self,
        name_or_ref: str,
        *,
        mode: Mode = "r",
        device: object = None,
        newer_than: str | Tensor | Bundle | None = None,
        timeout: float | None = 0,
    ) -> Any:
        """Gets and deletes in one step, so that only one caller has the value.

        A take that fails, or is interrupted while it waits, leaves the value in place.
        """
        return self._fetch(name_or_ref, mode, device, newer_than, timeout, True)

    def empty(
        self,
        shape: Shape,
        dtype: object = "float32",
        device: object = "cpu",
        timeout: float | None = 0,
    ) -> Tensor:
        """Returns a writable shared buffer, with unspecified contents. Fill it, then put it."""
        return self._native.empty(shape, dtype, device_name(device), timeout)

    def put_model(
        self,
        path: _files.Path,
        name: str | None = None,
        *,
        device: object = "cpu",
        providers: _models.Providers | None = None,
        meta: Mapping[str, Any] | None = None,
        ttl: float | EllipsisType | None = ...,
        scoped: bool = False,
        timeout: float | None = 0,
    ) -> str:
        """Optimises an ONNX model for `device`, and publishes graph and weights as one value.

        Needs onnxruntime. `providers` gives options to that device's providers. The other
        arguments are put's.
        """
        text, target = _meta.encode(meta), device_name(device)
        return _models.publish(
            path,
            target,
            providers,
            lambda optimised: _core.put_optimised_model(
                self._native, optimised, name, target, text, ttl, bool(scoped), timeout
            ),
        )

    def session(
        self,
        model: str,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: _models.Providers | None = None,
    ) -> onnxruntime.InferenceSession:
        """Returns a session over a model's shared weights. It stays on that version, its `ref`.

        `sess_options` are changed, and serve only one session.
        """
        return _models.open_session(model, self.get(model), sess_options, providers)

    def run(
        self,
        model: str | onnxruntime.InferenceSession,
        inputs: object,
        outputs: str | Iterable[str] | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> Bundle:
        """Runs a model, and returns its outputs as read-only views of shared memory.

        Args:
            model: A name or ref, to run in the daemon; or a session, to run in this thread,
                where Ctrl-C waits for the end.
            inputs: Whatever put takes. One tensor, or a list, goes by position.
            outputs: By default, all that can be shared.
            device: Where to have the outputs. A GPU must be the one that the model runs on.
            timeout: When to end the run and raise TimeoutError.
        """
        names = [outputs] if isinstance(outputs, str) else [*(outputs or ())]
        target = optional_device(device)
        tensors = _sources.borrow(inputs, on_copy=self._count_copy)
        by_position = not isinstance(inputs, Mapping)
        if hasattr(model, "run_with_iobinding"):
            return _local_run.run(self, model, tensors, by_position, names, target, timeout)
        return _core.run(self._native, model, tensors, by_position, names, target, timeout)

    def sender(
        self, name: str, device: object = None, backlog: int = 8, spin: float | None = None
    ) -> Sender:
        """Opens the sending end of a channel, making the channel if it is new.

        Args:
            device: Where messages go. By default a tensor stays where it is, and buffers are on
                the CPU.
            backlog: How many messages wait for the channel's first receiver; 0 discards them.
            spin: As for a receiver.
        """
        return Sender(self, name, self._open_sender(name, device, backlog, spin))

    def _open_sender(
        self, name: str, device: object, backlog: int, spin: float | None
    ) -> _core.Sender:
        return _core.open_sender(self._native, name, optional_device(device), backlog, spin)

    def receiver(
        self,
        name: str,
        group: str | None = None,
        capacity: int = 8,
        overflow: Overflow = "block",
        senders: int = 1,
        auto_ack: bool = True,
        spin: float | None = None,
    ) -> Receiver:
        """Opens the receiving end of a channel, making the channel if it is new.

        Args:
            group: Receivers that name the same group share its messages, and the group outlives
                them. With none, this receiver gets every message.
            capacity: How many undelivered messages each sender may have.
            overflow: What one more does: "block" holds its sender back, "drop_oldest" never does.
            senders: The stream ends once this many have called finish() and none is open.
            auto_ack: Whether the next receive, a reply and close() acknowledge a message.
            spin: How long a wait spins before it sleeps. By default, briefly, and only while that
                has been paying off.
        """
        native = _core.open_receiver(
            self._native, name, group, capacity, overflow, senders, bool(auto_ack), spin
        )
        return Receiver(self, name, native)

    def delete_channel(self, name: str, group: str | None = None) -> None:
        """Discards a channel, or one group, with its undelivered messages; or raises KeyError.

        Calls on its senders and receivers then raise KeyError. Views stay valid.
        """
        return _core.delete_channel(self._native, name, group)

    def delete(self, name_or_ref: str) -> None:
        """Removes a value, or raises KeyError. Views of it stay valid."""
        return self._native.delete(name_or_ref)

    def list(self, prefix: str = "") -> builtins.list[str]:
        """Returns the names that start with `prefix`, sorted."""
        return self._native.list(prefix)

    def stats(self) -> dict[str, Any]:
        """Returns the daemon's use of memory: in all, and by device, client, publisher, channel."""
        return self._native.stats()

    def close(self) -> None:
        """Ends this client's waits, ends of channels and scoped values. Its views stay valid."""
        return self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        for receiver in [*self._receivers] if kind is not None else ():
            receiver.abandon()
        self.close()

    def __reduce__(self) -> Any:
        raise UnsupportedTypeError(
            "A Client cannot be pickled. Pass its address, and connect in the other process."
        )

    def __repr__(self) -> str:
        return f"<tensorlend.Client of {self.address}>"


def connect(
    address: str | os.PathLike[str] | None = None,
    name: str | None = None,
    timeout: float | None = 10,
    *,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    client_cert: str | os.PathLike[str] | None = None,
    client_key: str | os.PathLike[str] | None = None,
    tls_server_name: str | None = None,
) -> Client:
    """Connects to a daemon, waiting up to `timeout` seconds for it to be there.

    Args:
        address: "unix:///dir/name.sock", or "host:port" to copy tensors over TCP. By default
            $TENSORLEND_ADDRESS, or else this user's default socket.
        name: What statistics and out-of-memory errors call this client.
        token: For "host:port", as are the rest. By default from $TENSORLEND_TOKEN_FILE or
            $TENSORLEND_TOKEN. Each of the rest defaults to its own variable, such as
            $TENSORLEND_TLS_CA.
        tls: By default on, unless the host is loopback and none of the next four is set.
        tls_ca: A PEM file of the authorities to trust. By default, the system's.
        client_cert: A PEM file, for a daemon that requires client certificates.
        client_key: Its key.
        tls_server_name: The name that the daemon's certificate must have, if not the host's.
    """
    return Client(
        address,
        name,
        timeout,
        token=token,
        tls=tls,
        tls_ca=tls_ca,
        client_cert=client_cert,
        client_key=client_key,
        tls_server_name=tls_server_name,
    )
