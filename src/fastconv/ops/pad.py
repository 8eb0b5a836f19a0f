"""Extending an array along its axes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastconv.arrays.operators import NumpyOperators, implements
from fastconv.arrays.tensor import Tensor
from fastconv.ops.reduce import plan_reduction
from fastconv.runtime.builder import FLOAT32, ProgramBuilder
from fastconv.runtime.dispatch import operation
from fastconv.runtime.strided import leading_order
from fastconv.specs.arguments import as_choice, as_int
from fastconv.specs.boundary import Boundary
from fastconv.specs.elementwise import as_key, is_supported
from fastconv.specs.runs import runs

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_REPEATING = {"reflect": Boundary.MIRROR, "symmetric": Boundary.SYMM, "wrap": Boundary.WRAP}
Pairs = tuple[tuple[Any, Any], ...]  # for each axis, before and after


def _interior(padded: Tensor, widths: Pairs, first_axis: int) -> Tensor:
    for axis, (before, after) in enumerate(widths[first_axis:], first_axis):
        padded = padded.narrow(axis, before, padded.shape[axis] - before - after)
    return padded


def _margins(
    padded: Tensor, axis: int, widths: tuple[int, int], mode: str
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each run of the padding: its side, itself, and the run of the interior that it repeats."""
    before, after = widths
    size = padded.shape[axis] - before - after
    for side, (first, end) in enumerate([(-before, 0), (size, size + after)]):
        margin = padded.narrow(axis, before + first, end - first)
        if size > 1 and mode in _REPEATING:
            for run in runs(size, _REPEATING[mode], first, end):
                source = padded.narrow(axis, before + run.elements.start, run.length)
                target = margin.narrow(axis, run.start, run.length)
                yield side, target, source.flip(axis) if run.backwards else source
        elif end > first:  # One element is broadcast.
            yield side, margin, padded.narrow(axis, before + side * (size - 1), 1)


@operation("pad")
def pad_op(
    builder: ProgramBuilder, x: Tensor, *, widths: Pairs, mode: str, values: Pairs
) -> Tensor:
    if not is_supported(x.dtype):
        raise TypeError(f"numpy.pad takes real numbers of at most 64 bits here, got {x.dtype}")
    if mode != "constant" and any(any(w) and not n for n, w in zip(x.shape, widths, strict=True)):
        raise ValueError(f"an empty axis can only be padded with a constant, got shape {x.shape}")
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, widths, strict=True))
    y = builder.ordered(shape, leading_order(x.ndim, [x]), x.dtype.newbyteorder("="))
    builder.copy(x, _interior(y, widths, 0))
    for axis in range(x.ndim):
        for side, margin, source in _margins(
            _interior(y, widths, axis + 1), axis, widths[axis], mode
        ):
            if mode == "constant":
                builder.fill(margin, values[axis][side])
            else:
                builder.copy(source, margin)
    return y


@operation("pad_backward")
def fold_padding(builder: ProgramBuilder, grad: Tensor, *, widths: Pairs, mode: str) -> Tensor:
    """Add each element of the padding to the one that it repeats."""
    builder.dtype = np.promote_types(grad.dtype, FLOAT32)
    builder.copy(grad, sums := builder.like(grad, builder.dtype))
    for axis in reversed(range(grad.ndim)):
        for _, margin, source in _margins(
            _interior(sums, widths, axis + 1), axis, widths[axis], mode
        ):
            if margin.shape != source.shape:
                options: Any = {"axes": (axis,), "keepdims": True, "dtype": builder.dtype}
                margin = plan_reduction(builder, margin, function="sum", **options)
            builder.apply("add", source, margin, out=source)
    return builder.converted(_interior(sums, widths, 0), grad.dtype.newbyteorder("="))


@pad_op.gradient
def _pad_gradient(call: Any, grad: Any, needs: tuple[bool, ...]) -> tuple[Any]:
    widths, mode, _ = call.settings
    if mode != "constant":
        return (fold_padding.call((grad,), (widths, mode)),)
    spans = zip(widths, call.arrays[0].shape, strict=True)
    return (grad[tuple(slice(before, before + length) for (before, _), length in spans)],)


fold_padding.gradient(lambda call, grad, needs: (pad_op.call((grad,), (*call.settings, ())),))


def _pairs(name: str, given: Any, ndim: int) -> list[list[Any]]:
    if isinstance(given, NumpyOperators):
        given._refuse(f"the place of numpy.pad's {name}", "give plain numbers")
    try:
        pairs: list[list[Any]] = np.broadcast_to(np.asarray(given), (ndim, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"{name} must be a number, (before, after), or such a pair for each of the {ndim} "
            f"axes, got {given!r}"
        ) from None
    return pairs


@implements(np.pad)
def _numpy_pad(array: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    if mode not in MODES:
        array._refuse(f"numpy.pad(..., mode={mode!r})", f"choose one of {MODES}")
    as_choice("reflect_type", options.pop("reflect_type", "even"), ("even",))
    constants = options.pop("constant_values", 0) if mode == "constant" else 0
    if options:
        raise ValueError(f"numpy.pad takes no {', '.join(options)} with mode {mode!r}")
    if isinstance(pad_width, dict):
        given = {axis % array.ndim: np.broadcast_to(pair, 2) for axis, pair in pad_width.items()}
        pad_width = [given.get(axis, (0, 0)) for axis in range(array.ndim)]
    widths = tuple(
        (as_int("pad_width", before), as_int("pad_width", after))
        for before, after in _pairs("pad_width", pad_width, array.ndim)
    )
    values = tuple(tuple(map(as_key, p)) for p in _pairs("constant_values", constants, array.ndim))
    return pad_op.call((array,), (widths, mode, values))
