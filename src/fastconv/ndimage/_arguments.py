"""SciPy's rules for the filters' arguments, with the exceptions that it raises."""

import math
import operator
from typing import Any

import numpy as np

from fastconv.specs.boundary import Boundary

MODES = {
    **dict.fromkeys(("reflect", "grid-mirror"), Boundary.SYMM),
    **dict.fromkeys(("constant", "grid-constant"), Boundary.FILL),
    **dict.fromkeys(("wrap", "grid-wrap"), Boundary.WRAP),
    "nearest": Boundary.NEAREST,
    "mirror": Boundary.MIRROR,
}


def is_several(value: object) -> bool:
    return not isinstance(value, str | bytes) and bool(np.iterable(value))


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if is_several(value) else [value] * count
    if len(values) != count:
        raise RuntimeError(
            f"sequence argument must have length equal to input rank: {name} needs {count} "
            f"values, one for each filtered axis, got {value!r}"
        )
    return values


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} cannot be interpreted as an integer, got {value!r}") from None


def as_float(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes) or np.iscomplexobj(value):
            raise TypeError
        return float(value)
    except TypeError:
        raise TypeError(f"{name} must be a real number, got {value!r}") from None


def as_axis(axis: Any, ndim: int) -> int:
    if not -ndim <= (number := as_integer("axis", axis)) < ndim:
        raise np.exceptions.AxisError(number, ndim)
    return number % ndim


def as_axes(axes: Any, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    if not (np.isscalar(axes) or np.iterable(axes)):
        raise ValueError(f"axes must be an integer, iterable of integers, or None, got {axes!r}")
    several: Any = axes if is_several(axes) else [axes]
    given = [as_integer("an item of axes", axis) for axis in several]
    for axis in given:
        if not -ndim <= axis < ndim:
            raise ValueError(
                f"specified axis: {axis} is out of range, in axes for a {ndim}-D input"
            )
    if len({axis % ndim for axis in given}) < len(given):
        raise ValueError(f"axes must be unique, got {axes!r}")
    return [axis % ndim for axis in given]


def as_boundary(mode: Any) -> Boundary:
    if is_several(mode):
        raise RuntimeError(f"A sequence of modes is not supported here, got mode={mode!r}")
    if not isinstance(mode, str) or mode not in MODES:
        raise RuntimeError(
            f"boundary mode not supported: mode must be one of {tuple(MODES)}, got {mode!r}"
        )
    return MODES[mode]


def as_boundaries(mode: Any, count: int) -> list[Boundary]:
    return [as_boundary(each) for each in per_axis("mode", mode, count)]


def taps_before(origin: Any, taps: int, flip: bool = False) -> int:
    """How many of a window's taps come before its pixel."""
    shift = as_integer("origin", origin)
    if not -(taps // 2) <= shift <= (taps - 1) // 2:
        raise ValueError(
            f"Invalid origin; with {taps} taps, origin must be from {-(taps // 2)} to "
            f"{(taps - 1) // 2}, got {origin!r}"
        )
    return (taps - 1) // 2 - shift if flip else taps // 2 + shift


def as_sigma(sigma: Any) -> float:
    value = as_float("sigma", sigma)
    if not 0 <= value < math.inf:
        raise ValueError(f"sigma must be finite and not negative, got {sigma!r}")
    return value


def require_numbers(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biufc" or dtype.char in "egG":
        raise RuntimeError(
            f"data type not supported: {name} must have a numeric dtype other than float16 and "
            f"long double, got {dtype}"
        )
