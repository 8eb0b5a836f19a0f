"""Rewrites a transform over any axes into dense `Fft` launches and the copies between them."""

import math
from dataclasses import replace

import numpy as np

from fastconv.arrays.layout import Shape
from fastconv.arrays.parts import as_reals, complex_type, part
from fastconv.arrays.tensor import Tensor
from fastconv.fft._request import Kind, Request
from fastconv.runtime.builder import ProgramBuilder
from fastconv.specs.fft import LONGEST_LINE, MAX_FFT_RANK, Fft

_NARROW = 6


def cut(x: Tensor, shape: Shape) -> Tensor:
    return x.view(tuple(map(min, x.shape, shape)), x.strides)


def _copy(builder: ProgramBuilder, x: Tensor, y: Tensor) -> None:
    """The host transposes two narrow axes slowly, so it takes one of them an index at a time."""
    axes = [axis for axis, length in enumerate(y.shape) if length > 1]
    if builder.on_host and y.size >= _NARROW**3:
        ours, theirs = (min(axes, key=lambda a: abs(each.strides[a])) for each in (y, x))
        if ours != theirs and max(y.shape[ours], y.shape[theirs]) <= _NARROW:
            for index in range(y.shape[ours]):
                builder.copy(x.narrow(ours, index, 1), y.narrow(ours, index, 1))
            return
    builder.copy(x, y)


def convert(builder: ProgramBuilder, x: Tensor, y: Tensor) -> None:
    """A copy, or of the real parts where only one of the two is complex."""
    if x.dtype.kind == "c" and y.dtype.kind != "c":
        x = part(x if x.dtype.isnative else builder.dense(x, dtype=complex_type(y.dtype)), 0)
    elif y.dtype.kind == "c" and x.dtype.kind != "c":
        builder.fill(part(y, 1), 0.0)
        y = part(y, 0)
    _copy(builder, x, y)


def _fitted(builder: ProgramBuilder, x: Tensor, shape: Shape, dtype: np.dtype) -> Tensor:
    """A dense copy of x, padded with zeros to `shape`."""
    corner = fitted = builder.new(shape, dtype=dtype)
    for axis, length in enumerate(x.shape):
        builder.fill(as_reals(corner.narrow(axis, length, shape[axis] - length)), 0.0)
        corner = corner.narrow(axis, 0, length)
    convert(builder, x, corner)
    return fitted


def _arranged(
    builder: ProgramBuilder, x: Tensor, kind: Kind, request: Request, axes: Shape, scale: float
) -> tuple[Fft, Shape]:
    """The launch that transforms some of the axes, and the order in which it needs x's."""
    real = kind.real and axes[-1] == request.axes[-1]
    others = tuple(axis for axis in range(x.ndim) if axis not in axes)
    spec = Fft(
        batch=math.prod(x.shape[axis] for axis in others),
        lengths=tuple(request.lengths[request.axes.index(axis)] for axis in axes),
        inner=1,
        real=real,
        inverse=kind.inverse,
        scale=scale,
        dtype=builder.dtype,
        real_input=not kind.real and x.dtype.kind != "c",
    )
    order, inner = (*others, *axes), math.prod(x.shape[axes[-1] + 1 :])
    neighbours = axes == tuple(range(axes[0], axes[-1] + 1))
    if neighbours and (x.layout.is_dense() or not x.transpose(order).layout.is_dense()):
        strided = replace(spec, batch=spec.batch // inner, inner=inner)
        if inner == 1 or builder.backend.supports(strided):
            return strided, tuple(range(x.ndim))
    return spec, order


def _groups(builder: ProgramBuilder, kind: Kind, request: Request) -> list[Shape]:
    """The axes of each launch. The real one is last in its group, which an inverse takes last.

    The host transforms neighbouring axes where they lie, so it joins no others. It would copy a
    whole item to join a very long one.
    """
    lengths = dict(zip(request.axes, request.lengths, strict=True))
    *rest, first = sorted(lengths, key=lambda a: (kind.real and a == request.axes[-1], a))
    groups: list[Shape] = [(first,)]
    for axis in reversed(rest):
        in_place = axis + 1 == groups[-1][0] and lengths[axis] <= LONGEST_LINE
        if len(groups[-1]) < MAX_FFT_RANK and (in_place or not builder.on_host):
            groups[-1] = axis, *groups[-1]
        else:
            groups.append((axis,))
    return groups[::-1] if kind.inverse and kind.real else groups


def _source_type(builder: ProgramBuilder, x: Tensor, kind: Kind, request: Request) -> np.dtype:
    first = _arranged(builder, x, kind, request, _groups(builder, kind, request)[0], 1.0)[0]
    real = builder.backend.supports(first) if first.real_input else kind.real and not kind.inverse
    return builder.dtype if real else complex_type(builder.dtype)


def source_shape_of(x: Tensor, request: Request) -> Shape:
    """x may be a band of the request's array, along axes that it leaves alone."""
    return tuple(request.source_shape[a] if a in request.axes else n for a, n in enumerate(x.shape))


def _needs_fitting(
    builder: ProgramBuilder, x: Tensor, y: Tensor, kind: Kind, request: Request
) -> bool:
    """No launch may write over its input, so an x that lies in y is copied too."""
    plain = x.is_plain(_source_type(builder, x, kind, request))
    return x.shape != source_shape_of(x, request) or not plain or x.slot == y.slot


def add_transform(
    builder: ProgramBuilder, x: Tensor, y: Tensor, kind: Kind, request: Request
) -> None:
    """x must be cut to the request already. It may lie in y."""
    if _needs_fitting(builder, x, y, kind, request):
        x = _fitted(
            builder, x, source_shape_of(x, request), _source_type(builder, x, kind, request)
        )
    groups = _groups(builder, kind, request)
    for axes in groups:
        last = axes is groups[-1]
        spec, order = _arranged(builder, x, kind, request, axes, request.scale if last else 1.0)
        result = y.transpose(order)
        if not (last and result.layout.is_dense()):
            sides = tuple((y if axis in axes else x).shape[axis] for axis in order)
            result = builder.new(sides, dtype=y.dtype if last else complex_type(builder.dtype))
        source = x.transpose(order)
        if not source.layout.is_dense():
            source = _fitted(builder, source, source.shape, source.dtype)
        builder.launch(spec, source, result)
        x = result.transpose(tuple(map(order.index, range(x.ndim))))
    if x.slot != y.slot:
        _copy(builder, x, y)


def copied_bytes(
    builder: ProgramBuilder, x: Tensor, y: Tensor, kind: Kind, request: Request
) -> int:
    """About how much `add_transform` holds beside x and y."""
    groups = _groups(builder, kind, request)
    order = _arranged(builder, x, kind, request, groups[0], 1.0)[1]
    results = 2 if len(groups) > 1 or order != tuple(sorted(order)) else not y.layout.is_dense()
    source = (
        math.prod(source_shape_of(x, request)) * _source_type(builder, x, kind, request).itemsize
    )
    fits = x.layout.is_dense() and not _needs_fitting(builder, x, y, kind, request)
    return results * y.layout.nbytes + (0 if fits else source)
