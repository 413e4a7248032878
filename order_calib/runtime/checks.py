"""Argument checks that the ops and their reference twins share. None of them reads a value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from order_calib.runtime import torch_private

MAX_CLASSES = 2**24
MAX_HEAD = 1024
MAX_STEPS = 4096
FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

Gate = str | Callable[[Tensor], Tensor]


def result_type(x: Tensor) -> torch.dtype:
    """The type that results for `x` have, and that they are computed in."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def check_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, and it is a {type(value).__name__}. "
            "Convert it with torch.as_tensor."
        )
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, and it is {kind}.")


def check_floats(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{name} must be float32, float64, float16 or bfloat16, and it is {value.dtype}. "
            "Convert it with .float()."
        )


def check_same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} must be on the same device as {other_name}: {other_name} is on "
            f"{other.device} and {name} is on {value.device}. Move it with .to()."
        )


def check_module(module: torch.nn.Module, x: Tensor) -> None:
    """Checks that a module's own buffers are where its input is."""
    for buffer in torch_private.own_buffers(module):
        if buffer is not None:
            check_same_device("the module", buffer, "its input", x)


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, and it is {value!r}.")


def check_count(name: str, value: int, low: int, high: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, and it is {value!r}.")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, and it is {value}.")


def check_rows(name: str, x: Tensor, dim: int) -> int:
    """Checks a tensor of logits, and returns `dim` as a non-negative axis."""
    check_floats(name, x)
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"dim must be an int, and it is {dim!r}.")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(
            f"dim must name an axis of {name}: {name} is {tuple(x.shape)} and dim is {dim}."
        )
    dim = int(dim) % x.ndim
    if not 1 <= x.shape[dim] <= MAX_CLASSES:
        raise ValueError(
            f"A row holds from 1 to {MAX_CLASSES} classes: {name} is {tuple(x.shape)} and dim is "
            f"{dim}. Check that dim names the axis of classes."
        )
    return dim


def check_classes(x: Tensor, dim: int, num_classes: int) -> None:
    if x.shape[dim] != num_classes:
        raise ValueError(
            f"This module takes rows of {num_classes} classes: x is {tuple(x.shape)} and dim is "
            f"{dim}. Check that dim names the axis of classes."
        )


def check_indices(values: Tensor, indices: Tensor) -> None:
    check_tensor("indices", indices)
    if indices.dtype != torch.int64:
        raise TypeError(f"indices must be int64, as sort returns them, and is {indices.dtype}.")
    if indices.shape != values.shape:
        raise ValueError(
            f"indices must have the shape of values: values is {tuple(values.shape)} and indices "
            f"is {tuple(indices.shape)}. Pass both results of sort."
        )
    check_same_device("indices", indices, "values", values)


def check_formula(gate: Gate, activation: str | None, anchor: str) -> None:
    if not callable(gate):
        check_choice("gate", gate, ("abs", "square"))
    check_choice("activation", activation, (None, "softplus"))
    check_choice("anchor", anchor, ("top", "bottom"))


def prepare_m(name: str, x: Tensor, m: Tensor, dim: int) -> Tensor:
    """Checks `m`, and returns it with the axes of `x`, in float64 exactly when `x` is."""
    check_floats("m", m)
    check_same_device("m", m, name, x)
    if m.shape != x.shape:
        _check_m_shape(name, x, m, dim)
        if m.ndim != x.ndim:
            m = m.view([m.shape[0] if axis == dim else 1 for axis in range(x.ndim)])
    if x.dtype == torch.float64:
        return m.double()
    if m.dtype == torch.float64:
        # A finite slope must stay finite.
        largest = torch.finfo(torch.float32).max
        return torch.where(m.isinf(), m, m.clamp(-largest, largest)).float()
    return m


def _check_m_shape(name: str, x: Tensor, m: Tensor, dim: int) -> None:
    def received() -> str:
        return f"{name} is {tuple(x.shape)} and m is {tuple(m.shape)}."

    if m.ndim not in (1, x.ndim):
        raise ValueError(f"m needs one axis or as many as {name}: {received()}")
    entries = m.shape[0] if m.ndim == 1 else m.shape[dim]
    if entries != x.shape[dim]:
        raise ValueError(
            f"m needs one entry for each class along dim: {received()}\n"
            "The last entry of m is the offset; append a zero if you have none."
        )
    if m.ndim > 1 and any(a != b and a != 1 for a, b in zip(m.shape, x.shape, strict=True)):
        raise ValueError(f"Each other axis of m must match {name} or have size 1: {received()}")


def check_not_a_column(name: str, x: Tensor, context: Tensor) -> None:
    """Refuses UMNN's shapes, (n, 1) and (n, features), which would broadcast to (n, n)."""
    rows = context.shape[:-1]
    if x.shape == (*rows, 1) and any(size != 1 for size in rows):
        raise ValueError(
            f"context must have one more axis than {name}, for its features: {name} is "
            f"{tuple(x.shape)} and context is {tuple(context.shape)}. For one value in each "
            f"context, pass {name}[..., 0] or context[..., None, :]. For every value in every "
            "context, pass context[None]."
        )


def check_context(context: Tensor) -> None:
    check_floats("context", context)
    if context.ndim == 0:
        raise ValueError("context needs a last axis of features, and it has no axes.")


def prepare_limits(
    upper: Tensor | float, lower: Tensor | float, context: Tensor | None, steps: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checks an integral's arguments, and returns them with one shape, type and device."""
    check_count("steps", steps, 1, MAX_STEPS)
    (upper, lower), context = prepare_inputs({"upper": upper, "lower": lower}, context)
    return upper, lower, None if context is None else context.expand(*upper.shape, -1)


def prepare_inputs(
    inputs: dict[str, Any], context: Tensor | None
) -> tuple[list[Tensor], Tensor | None]:
    """Gives all one type, and the inputs the result's shape. Each context stays one row."""
    tensors = {name: t for name, t in inputs.items() if not isinstance(t, (int, float))}
    for name, value in tensors.items():
        check_floats(name, value)
    shapes = [t.shape for t in tensors.values()]
    if context is not None:
        check_context(context)
        for name, value in tensors.items():
            check_not_a_column(name, value, context)
        tensors["context"] = context
        shapes.append(context.shape[:-1])
    if not tensors:
        raise TypeError(f"{' or '.join(inputs)} must be a torch.Tensor. Use torch.as_tensor.")
    first_name, first = next(iter(tensors.items()))
    dtype = torch.float32
    for name, value in tensors.items():
        check_same_device(name, value, first_name, first)
        if value.dtype == torch.float64:
            dtype = torch.float64

    shape = shapes[0]
    try:
        if any(other != shape for other in shapes):
            shape = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        received = " and ".join(f"{name} is {tuple(t.shape)}" for name, t in tensors.items())
        raise ValueError(
            f"The inputs must broadcast, leaving out the last axis of any context: {received}."
        ) from None

    def prepared(value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return first.new_full(shape, value, dtype=dtype)
        return value.to(dtype) if value.shape == shape else value.to(dtype).expand(shape)

    return [prepared(t) for t in inputs.values()], None if context is None else context.to(dtype)
