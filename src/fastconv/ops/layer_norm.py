"""Layer normalisation."""

import math
from typing import Any

from fastconv.arrays.layout import Shape
from fastconv.arrays.tensor import Tensor
from fastconv.ops.common import affine_gradients
from fastconv.ops.group_norm import group_norm
from fastconv.ops.pointwise import add, multiply
from fastconv.runtime.builder import ProgramBuilder, Use, layer_result_type
from fastconv.runtime.dispatch import Call, operation
from fastconv.runtime.inputs import as_array, returning_borrowed
from fastconv.runtime.strided import leading_order
from fastconv.specs.arguments import as_int, as_real, is_sequence
from fastconv.specs.norm import MAX_NORMALISED_ROW, ChannelSum, LayerNorm, LayerNormBackward


def as_normalized_shape(given: Any) -> Shape:
    lengths = given if is_sequence(given) else (given,)
    if not len(lengths):
        raise ValueError("normalized_shape must have at least one axis, got none")
    return tuple([as_int("normalized_shape", length) for length in lengths])


def _check_shapes(normalized: Shape, x: Any, weight: Any, bias: Any) -> None:
    if x.shape[-len(normalized) :] != normalized:
        raise ValueError(f"x's shape must end with {normalized}, got {x.shape}")
    for name, term in (("weight", weight), ("bias", bias)):
        if term is not None and term.shape != normalized:
            raise ValueError(f"{name} must have normalized_shape, {normalized}, got {term.shape}")


class _Rows:
    """Arrays of x's shape as matrices, with a row to normalise. Rows keep x's order in memory."""

    def __init__(self, builder: ProgramBuilder, x: Tensor, normalized: Shape) -> None:
        self._builder, self._shape = builder, x.shape
        first = x.ndim - len(normalized)
        self.count, self.length = math.prod(x.shape[:first]), math.prod(normalized)
        leading = leading_order(first, [x.view(x.shape[:first], x.strides[:first])])
        self._order = *leading, *range(first, x.ndim)
        if not x.transpose(self._order).layout.is_dense():
            self._order = tuple(range(x.ndim))
        self._first = first

    def new(self, *, whole: bool = True) -> Tensor:
        """A result like x or, unless `whole`, with a number for each row."""
        end = None if whole else self._first
        dtype = self._builder.result_dtype if whole else self._builder.dtype
        return self._builder.ordered(self._shape[:end], self._order[:end], dtype)

    def use(self, x: Tensor | None) -> Tensor | None:
        return x and x.transpose(self._order[: x.ndim])


@operation("layer_norm")
def layer_norm_op(
    builder: ProgramBuilder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    normalized_shape: Shape,
    eps: object,
) -> tuple[Tensor, ...]:
    builder.choose_type(x, weight, bias)
    _check_shapes(normalized_shape, x, weight, bias)
    rows, epsilon = _Rows(builder, x, normalized_shape), as_real("eps", eps, minimum=0)
    y, mean, rstd = rows.new(), rows.new(whole=False), rows.new(whole=False)
    if x.size:
        spec = LayerNorm(
            rows=rows.count,
            length=rows.length,
            dtype=builder.dtype,
            eps=epsilon,
            weight=bool(weight),
            bias=bool(bias),
        )
        builder.run(spec, [rows.use(x), weight, bias], [rows.use(t) for t in (y, mean, rstd)])
    return y, mean, rstd


@operation("layer_norm_backward", outputs=2)
def layer_norm_backward_op(
    builder: ProgramBuilder,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    *,
    normalized_shape: Shape,
    needs: tuple[bool, ...],
    accumulate: bool,
) -> tuple[Tensor | None, ...]:
    builder.choose_type(grad, x, weight)
    rows = _Rows(builder, x, normalized_shape)
    dx = rows.new() if needs[0] else None
    sums = affine_gradients(builder, x, normalized_shape, needs[1:], (dweight, dbias), accumulate)
    if not x.size:
        return dx, *sums
    spec = LayerNormBackward(
        rows=rows.count,
        length=rows.length,
        dtype=builder.dtype,
        weight=bool(weight),
        dx=needs[0],
        sums=any(sums),
    )
    parts = [builder.new((spec.parts, spec.length)) if spec.sums else None for _ in sums]
    builder.run(spec, [*map(rows.use, (grad, x, mean, rstd)), weight], [rows.use(dx), *parts])
    adding = ChannelSum(
        batch=spec.parts,
        channels=spec.length,
        pixels=1,
        dtype=spec.dtype,
        channels_last=True,
        accumulate=accumulate,
    )
    for part, result in zip(parts, sums, strict=True):
        if result:
            builder.run(adding, [part], [Use(result, channels_last=False, updated=accumulate)])
    return dx, *sums


@layer_norm_op.gradient
def _layer_norm_gradient(call: Call, grads: Any, needs: tuple[bool, ...]) -> Any:
    (x, weight, _), (_, mean, rstd) = call.arrays, call.result
    arrays = grads[0], x, mean, rstd, weight, None, None
    return layer_norm_backward_op.call(arrays, (call.settings[0], needs, False))


def _long_rows(given: tuple[Any, ...], normalized: Shape, eps: float) -> Any:
    """A long row goes through group norm, whose kernels share a row among threads."""
    arrays: list[Any] = [
        None if item is None and name != "x" else as_array(name, item)
        for name, item in zip(layer_norm_op.array_names, given, strict=True)
    ]
    x, weight, bias = arrays
    _check_shapes(normalized, x, weight, bias)
    with returning_borrowed(given, arrays):
        # The statistics must be as exact as the result's type.
        floats = [t.dtype for t in (weight, bias) if t is not None and t.dtype.char in "fd"]
        dtype = layer_result_type(x.dtype, *floats)
        if x.dtype.kind in "biuf" and dtype != layer_result_type(x.dtype):
            x = x.astype(dtype.char)
        y = group_norm(x.reshape(-1, 1, math.prod(normalized)), 1, eps=eps).reshape(x.shape)
        y = y if weight is None else multiply(y, weight)
        return y if bias is None else add(y, bias)


def layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """Normalise over the last axes: ``(x - mean) / sqrt(var + eps) * weight + bias``.

    Parameters
    ----------
    x : array_like
    normalized_shape : int or tuple of int
        The lengths of the last axes, over which each mean and biased variance is taken.
    weight, bias : array_like of `normalized_shape`, optional
    eps : float

    Returns
    -------
    array
        In x's memory order if the normalised axes are its innermost, and otherwise in C order.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.layer_norm([[1.0, 3.0], [9.0, 1.0]], 2, eps=0)
    array([[-1.,  1.],
           [ 1., -1.]])
    """
    normalized = as_normalized_shape(normalized_shape)
    if math.prod(normalized) > MAX_NORMALISED_ROW:
        return _long_rows((x, weight, bias), normalized, eps)
    return layer_norm_op.call((x, weight, bias), (normalized, eps))[0]
