"""Runs the caller's own InferenceSession, with its outputs in shared memory."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, Any

from tensorlend import _core, _models
from tensorlend._bundle import Bundle
from tensorlend._errors import InvalidArgumentError, TimedOutError
from tensorlend._tensor import Tensor

if TYPE_CHECKING:
    from tensorlend._client import Client

# Our names for ONNX's element types.
_TYPES = {
    "float": "float32",
    "uint8": "uint8",
    "int8": "int8",
    "uint16": "uint16",
    "int16": "int16",
    "int32": "int32",
    "int64": "int64",
    "bool": "bool",
    "float16": "float16",
    "double": "float64",
    "uint32": "uint32",
    "uint64": "uint64",
    "bfloat16": "bfloat16",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "uint4": "uint4",
    "int4": "int4",
    "float4e2m1": "float4_e2m1fn",
}


def _dtype(port: Any) -> str | None:
    return _TYPES.get(port.type.removeprefix("tensor(").removesuffix(")"))


def _describe(ports: list[Any]) -> str:
    return ", ".join(f"{port.name!r} ({_dtype(port) or port.type} {port.shape})" for port in ports)


def _match(
    session: Any, inputs: Tensor | dict[str, Tensor], by_position: bool
) -> dict[str, Tensor]:
    """Checks the inputs, and names those that are given by position."""
    required = session.get_inputs()
    ports = {port.name: port for port in required + session.get_overridable_initializers()}
    inputs = {"": inputs} if isinstance(inputs, Tensor) else inputs
    problems = ["There are too many inputs"] if by_position and len(inputs) > len(ports) else []
    if by_position:
        inputs = dict(zip(ports, inputs.values(), strict=False))
    for name, tensor in inputs.items():
        if name not in ports:
            problems.append(f"The input {name!r} is unknown")
            continue
        shape = ports[name].shape
        fits = not shape or (
            len(shape) == len(tensor.shape)
            and all(
                not isinstance(a, int) or a == b for a, b in zip(shape, tensor.shape, strict=True)
            )
        )
        if _dtype(ports[name]) not in (None, tensor._dtype) or not fits:
            problems.append(f"The input {name!r} is {tensor._dtype} {list(tensor.shape)}")
    problems += [
        f"The input {port.name!r} is missing"
        for port in required
        if port.name not in inputs and not port.type.startswith("optional")
    ]
    if problems:
        raise InvalidArgumentError(f"{problems[0]}. The model expects {_describe(required)}.")
    return inputs


def _choose(session: Any, names: list[str]) -> list[Any]:
    ports = {port.name: port for port in session.get_outputs()}
    supported = [name for name, port in ports.items() if _dtype(port)]
    problem = None if names or supported else "Every output is unsupported"
    for name in names:
        if name not in supported or names.count(name) > 1:
            why = (
                "unsupported" if name in ports and name not in supported else "unknown or repeated"
            )
            problem = f"The output {name!r} is {why}"
    if problem:
        raise InvalidArgumentError(f"{problem}. The model gives {_describe(list(ports.values()))}.")
    return [ports[name] for name in names or supported]


def _known_shapes(session: Any, inputs: dict[str, Tensor], ports: list[Any]) -> dict[str, Any]:
    """Returns the output shapes that follow from the inputs' own."""
    sizes = {
        symbol: size
        for port in session.get_inputs()
        if port.name in inputs
        for symbol, size in zip(port.shape, inputs[port.name].shape, strict=False)
        if isinstance(symbol, str)
    }
    shapes = {port.name: [sizes.get(dim, dim) for dim in port.shape] for port in ports}
    # An empty shape may mean that the rank is unknown. An input that is passed through ignores
    # its binding.
    return {
        name: shape
        for name, shape in shapes.items()
        if shape and all(isinstance(dim, int) and dim > 0 for dim in shape) and name not in inputs
    }


def _run(
    session: Any,
    inputs: dict[str, Any],
    ports: list[Any],
    buffers: dict[str, Tensor],
    device: str,
    options: Any,
) -> dict[str, Any]:
    """Returns each output as its buffer, or as the OrtValue that the runtime made."""
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    kind, _, index = device.partition(":")
    for port in ports:
        if port.name in buffers:
            binding.bind_ortvalue_output(port.name, buffers[port.name].ortvalue())
        else:
            binding.bind_output(port.name, kind, int(index or 0))
    session.run_with_iobinding(binding, options)
    results = {}
    for port, value in zip(ports, binding.get_outputs(), strict=True):
        buffer = buffers.get(port.name)
        in_place = buffer is not None and buffer.data_ptr() == value.data_ptr()
        results[port.name] = buffer if in_place else value
    return results


def _device_of(session: Any, device: str | None) -> str:
    cuda = session.get_provider_options().get(_models.CUDA)
    if device is None:
        return "cpu" if cuda is None else f"cuda:{cuda.get('device_id', 0)}"
    if device != "cpu" and (cuda is None or not device.startswith("cuda")):
        raise InvalidArgumentError(f"The session has no provider for {device!r}.")
    return device


def run(
    client: Client,
    session: Any,
    inputs: Tensor | dict[str, Tensor],
    by_position: bool,
    outputs: list[str],
    device: str | None,
    timeout: float | None,
) -> Bundle:
    """Implements Client.run for a session."""
    import onnxruntime

    device = _device_of(session, device)
    _core.check_timeout(timeout)
    named = _match(session, inputs, by_position)
    ports = _choose(session, outputs)
    feed = {}
    for name, tensor in named.items():
        if not tensor._compact:
            tensor = tensor._copy()
            client._count_copy(0 if tensor._address else tensor.nbytes)
        feed[name] = (tensor if tensor._device.startswith("cuda:") else tensor.to("cpu")).ortvalue()
    dtypes = {port.name: _dtype(port) for port in ports}
    buffers = {
        name: client.empty(shape, dtypes[name], device)
        for name, shape in _known_shapes(session, named, ports).items()
    }

    options = onnxruntime.RunOptions()
    options.log_severity_level = _models.FATAL_ONLY
    timer = threading.Timer(timeout or 0, setattr, (options, "terminate", True))
    if timeout is not None and timeout < threading.TIMEOUT_MAX:
        timer.start()
    try:
        try:
            results = _run(session, feed, ports, buffers, device, options)
        except RuntimeError as error:
            if not buffers or "shape" not in str(error).lower() or options.terminate:
                raise
            # A model may use one symbol for sizes that differ.
            results = _run(session, feed, ports, {}, device, options)
    except RuntimeError as error:
        if options.terminate:
            raise TimedOutError(f"The run did not end within {timeout:g} s.") from None
        raise InvalidArgumentError(f"The run failed: {_models.printable(error)}") from None
    finally:
        timer.cancel()

    # Publishing seals the buffers, and copies what is not in one.
    members = client.take(client.put(results, scoped=True))
    unsupported = {
        port.name: "strings"
        if port.type == "tensor(string)"
        else "a sequence, map or sparse tensor"
        for port in session.get_outputs()
        if not _dtype(port)
    }
    meta = json.dumps({"unsupported_outputs": unsupported}) if unsupported and not outputs else ""
    return Bundle._of(members, "", meta)
