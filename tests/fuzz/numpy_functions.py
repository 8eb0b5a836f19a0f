"""NumPy's functions on traced values and on GPU arrays, which NumPy judges."""

import math
import operator
from functools import partial

import numpy as np
import scipy.fft
from numpy_cases import types_of
from odd_arrays import HostTensor

import fastconv as fc
from fuzz import routes
from fuzz.dice import Call, Can
from fuzz.operations import broadcastable

CONTINUOUS = {
    1: "negative positive absolute fabs square tanh sin cos",
    2: "add subtract multiply maximum minimum",
}
OTHERS = {
    1: "sqrt exp log log1p reciprocal sign floor ceil rint isnan isinf isfinite invert logical_not",
    2: "divide power less less_equal greater greater_equal equal not_equal bitwise_and bitwise_or "
    "bitwise_xor logical_and logical_or logical_xor",
}
OPERATORS = "add sub mul truediv and_ or_ xor lt le gt ge"
IN_PLACE = {"add": operator.iadd, "subtract": operator.isub, "multiply": operator.imul}
METHODS = "sum mean var std max min argmax argmin any all clip take swapaxes squeeze ravel astype"


def step(dice, name, **arguments):
    """One function of `x`, as (name, function, its other arguments), at times as a method."""
    method = name in METHODS.split() and dice.chance(0.4)
    positional = name in ("astype", "reshape")

    def function(x, **options):
        given = ((*options.values(),), {}) if positional else ((), options)
        if method and hasattr(x, name) and name not in ("clip", "swapaxes"):
            return getattr(x, name)(*given[0], **given[1])
        if method and hasattr(x, name):
            return getattr(x, name)(*options.values())
        return getattr(np, name)(x, *given[0], **given[1])

    return name, function, arguments


def typed(dice, shape):
    """Small values of any type that the device has."""
    dtype = dice.choice(types_of(dice.device))
    values = 4 * dice.floats(*shape, positive=dtype.kind == "u")
    return np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)


def updated(update, x, y):
    """What was computed from an array before its update keeps the old values."""
    target = np.copy(np.broadcast_to(x, np.shape(x) or 1))
    if hasattr(y, "shape") and not isinstance(
        y, np.generic
    ):  # The target must be traced if either array is.
        target = target + np.zeros_like(y, x.dtype)
    before = np.square(target)
    return update(target, y) + before


def elementwise(dice, x, table=CONTINUOUS, draw=None):
    draw = draw or (lambda dice, shape: dice.floats(*shape))
    other = draw(dice, broadcastable(dice, x.shape))
    other = dice.choice([other, other, other, 2, 3, 0.5, -0.75, True])
    if dice.chance(0.1):
        return step(dice, "clip", a_min=dice.choice([None, -1, 0]), a_max=dice.choice([1, 2.5]))
    if dice.chance(0.1):
        mask = np.asarray(dice.numpy.random(broadcastable(dice, x.shape)) < 0.5)
        return "where", lambda x, mask, y: np.where(mask, x, y), {"mask": mask, "y": other}
    arity = dice.randint(1, 2)
    name = dice.choice(table[arity].split())
    name = "sqrt" if name == "reciprocal" and x.dtype.kind != "f" else name  # That is refused.
    function = getattr(np, name)
    if arity == 1:
        return name, lambda x: function(x), {}
    if name == "power":  # NumPy's `**` takes a shortcut on bools, which changes the type.
        return (
            name,
            lambda x, y: np.power(x, y) if x.dtype == bool else x**y,
            {"y": dice.choice([2, 3, 0.5, 1, -1, 0, 4])},
        )
    if table is OTHERS and dice.chance(0.3):
        function = getattr(operator, name := dice.choice(OPERATORS.split()))
    if name in IN_PLACE and dice.chance(0.2):
        return f"{name} in place", partial(updated, IN_PLACE[name]), {"y": other}
    flipped = dice.chance(0.3)
    return name, lambda x, y: function(y, x) if flipped else function(x, y), {"y": other}


def reduction(dice, x, names="sum mean var max min amax amin"):
    name = dice.choice(names.split())
    axis = dice.choice([None, *dice.axes(x.ndim)[:1], *[dice.axes(x.ndim)] * ("arg" not in name)])
    options = dice.some(keepdims=True) | ({} if dice.chance(0.1) else {"axis": axis})
    if name in ("var", "std") and min(x.shape, default=0) > 1 and axis != ():
        options |= dice.some(ddof=1)
    return step(dice, name, **options)


def random_index(dice, shape):
    def item(length):
        ends = (dice.choice([None, dice.randint(-length - 1, length + 1)]) for _ in range(2))
        span = slice(*ends, dice.choice([None, 1, 2, -1, -3]))
        return dice.randrange(-length, length) if length and dice.chance(0.25) else span

    items = [item(length) if dice.chance(0.6) else slice(None) for length in shape]
    start = dice.randint(0, len(items))
    items[start : dice.randint(start, len(items))] = [...]
    for _ in range(dice.choice([0, 0, 1, 2])):
        items.insert(dice.randint(0, len(items)), None)
    return tuple(items)


def view(dice, x):
    ndim, sides = x.ndim, dice.sample(x.shape, x.ndim)
    cut, order = dice.randint(0, ndim), dice.sample(range(ndim), ndim)
    shape = dice.choice([(*sides[:cut], -1), (math.prod(sides[:cut]), *sides[cut:])])
    choices = [
        *[("getitem", lambda x, index: x[index], {"index": random_index(dice, x.shape)})] * 4,
        step(dice, "reshape", shape=shape),
        step(dice, "transpose", **dice.some(axes=order)),
        step(dice, "flip", **dice.some(axis=dice.axes(ndim))),
        step(dice, dice.choice(["ravel", "squeeze", "copy"])),
        step(dice, "expand_dims", axis=dice.randint(-ndim - 1, ndim)),
        step(dice, "broadcast_to", shape=(2, *(3 if n == 1 else n for n in x.shape))),
        ("methods", lambda x: x.transpose().copy("C").flatten().reshape(1, -1, order="C").mT.T, {}),
    ]
    if ndim:
        first, second = dice.randrange(-ndim, ndim), dice.randrange(-ndim, ndim)
        choices += [
            step(dice, "swapaxes", axis1=first, axis2=second),
            step(dice, "moveaxis", source=first, destination=second),
            step(dice, "rollaxis", axis=first, start=second),
        ]
    return dice.choice(choices)


def rearrangement(dice, x):
    if not x.ndim:
        return view(dice, x)
    axis = dice.randrange(-x.ndim, x.ndim)
    length, mode = x.shape[axis], dice.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
    widths = dice.choice([1, [(dice.randint(0, 3), dice.randint(0, 3)) for _ in x.shape]])
    fill = dice.some(constant_values=2) if mode == "constant" else {}
    picks = dice.numpy.integers(-length, max(length, 1), dice.shape(dice.randint(0, 2), rare=9))
    if not length and x.shape.count(0) > 1:  # NumPy checks no index when its result is empty.
        picks = np.zeros(0, int)
    name, split = dice.choice(["concatenate", "stack"]), dice.choice(["split", "array_split"])
    cuts = dice.choice([1, 2, sorted(dice.randint(0, length) for _ in range(2))])

    def wrapped(x):  # NumPy would take for ever to wrap a spoiled index, or on an empty axis.
        return np.take(x, picks.tolist(), axis, mode="wrap" if x.size else "raise")

    def joined(x, y, axis):
        return getattr(np, name)([x, y, x], axis=axis)

    def swapped(x, cuts, axis):
        return np.concatenate(getattr(np, split)(x, cuts, axis)[::-1], axis)

    choices = [
        step(dice, "pad", pad_width=widths if x.ndim < 4 else 1, mode=mode, **fill),
        ("take", wrapped, {}),
        step(dice, "take", indices=picks.tolist(), axis=axis, **dice.some(mode="clip")),
        (name, joined, {"y": dice.floats(*x.shape), "axis": axis}),
        (split, swapped, {"cuts": cuts, "axis": axis}),
    ]
    if x.dtype.char in ("efd" if dice.device == "cpu" else "f"):
        w = (dice.floats(x.shape[-1], dice.size()) / 4).astype(x.dtype)
        choices.append(("matmul", lambda x, y: x @ y, {"y": w}))
    return dice.choice(choices)


def conversion(dice, x):
    dtype = dice.choice(types_of(dice.device))

    def about(x):
        facts = np.ndim(x), np.size(x), *np.shape(x), np.result_type(x).itemsize
        return np.full_like(x, sum(facts) % 100 + np.iscomplexobj(x) + 2 * np.isrealobj(x))

    choices = [
        # What a negative float becomes in an unsigned type is unspecified.
        *[step(dice, "astype", dtype=dtype if dtype.kind != "u" else np.dtype("i2"))] * 3,
        step(dice, "full_like", fill_value=3, **dice.some(dtype=dtype)),
        step(dice, dice.choice(["zeros_like", "ones_like"]), **dice.some(dtype=dtype)),
        ("shape", about, {}),
    ]
    return dice.choice(choices)


def traced(dice, name, function, arguments, can, **fields):
    """NumPy's own arrays reach fastconv only inside a trace."""

    def ours(**given):
        if not hasattr(given["x"], "__dlpack__") and not hasattr(given["x"], "device"):
            raise TypeError("this call would never reach fastconv")
        # NumPy by itself, on arrays that are closed over, would not know another library's.
        given |= {key: fc.asarray(x) for key, x in given.items() if type(x) is HostTensor}
        if dice.device != "cpu" and dice.chance(0.6):
            return function(**given)
        arrays = {key: given[key] for key in routes.array_keys(given)}
        return fc.compile(routes.of_arrays(function, given, arrays))(*arrays.values())

    can |= Can.ROUND if "matmul" in name else Can.NOTHING
    return Call(f"numpy {name}", ours, function, arguments, can, like_scipy=True, **fields)


def one_function(dice):
    shape = dice.shape(dice.randint(0, 4))
    x = typed(dice, shape) if dice.chance(0.5) else dice.floats(*shape)
    name, function, arguments = dice.choice(
        [
            lambda: elementwise(dice, x, CONTINUOUS, typed),
            lambda: elementwise(dice, x, OTHERS, typed),
            lambda: elementwise(dice, x, OTHERS, typed),
            lambda: reduction(dice, x),
            lambda: reduction(dice, x, "std argmax argmin any all"),
            lambda: view(dice, x),
            lambda: rearrangement(dice, x),
            lambda: conversion(dice, x),
        ]
    )()
    can = Can.EXPORT if name == "astype" else Can.EXPORT | Can.DIFFERENTIATE
    return traced(dice, name, function, {"x": x} | arguments, can)


def long_reduction(dice):
    x = dice.floats(*dice.sample([dice.randint(1, 6000), *dice.shape(2, usual=3, rare=9)], 3))
    name, function, arguments = reduction(dice, x, "sum mean var max argmin")

    def in_float64(x, **options):  # NumPy's own float32 sums drift.
        dtype = np.asarray(function(x, **options)).dtype
        x = np.asarray(x)
        wide = x.astype(np.result_type(x, float)) if x.dtype.kind in "biufc" else x
        return np.asarray(function(wide, **options), dtype)

    call = traced(dice, name, function, {"x": x} | arguments, Can.DIFFERENTIATE)
    return call._replace(reference=in_float64)


def chain(dice):
    """Several continuous steps, which a graph fuses, folds and lays out together."""
    x = y = dice.floats(*dice.shape(dice.randint(1, 4), rare=20, empty=0.005))
    steps, arrays = [], {}
    for number in range(dice.randint(2, 6)):
        kind = dice.choice([elementwise, elementwise, elementwise, reduction, view, rearrangement])
        name, function, options = kind(dice, y)
        try:
            after = np.asarray(function(y, **options))
        except (ValueError, IndexError):
            continue
        if after.size < 5000 and abs(after).max(initial=0) < 30:
            keys = {key: f"{key}{number}" for key in routes.array_keys(options)}
            arrays |= {keys[key]: options.pop(key) for key in keys}
            steps.append((name, function, options, keys, dice.chance(0.25)))
            y = after

    def run(x, **arrays):
        results = [x]
        for _, function, options, keys, is_result in steps:
            x = function(x, **options, **{key: arrays[given] for key, given in keys.items()})
            results[:] = [x, *results[not is_result :]]
        return results

    name = ", ".join(f"{name}{options or ''}" for name, _, options, _, _ in steps)
    can = Can.EXPORT | Can.DIFFERENTIATE
    return traced(dice, name, run, {"x": x} | arrays, can, slack=10)


def derivative(dice):
    """A chain's gradient, against the same in float64. Its own gradient is a second derivative."""
    inner = chain(dice)

    def gradient(x, **others):
        return fc.grad(lambda x: np.sum(np.sin(inner.reference(x, **others)[0] / 8)))(x)

    def reference(x, **others):
        x = np.asarray(x)
        return gradient(x.astype(np.result_type(x, float)), **others).astype(x.dtype)

    name = f"gradient of {inner.name}"
    call = traced(dice, name, gradient, inner.arguments, Can.DIFFERENTIATE, slack=10)
    return call._replace(reference=reference)


def spectrum(dice):
    """Arithmetic on a Fourier transform, and back to real numbers."""
    x = dice.floats(*dice.shape(dice.randint(1, 3), usual=7, rare=20, empty=0))
    forward = dice.choice(["fft", "ifft", "rfft", "fftn", "rfftn"])
    norm = dice.choice([None, "ortho", "forward"])
    shape = getattr(np.fft, forward)(x).shape
    y, factor = dice.floats(*broadcastable(dice, shape)), dice.choice([2, 0.5 - 1j])
    arithmetic = dice.choice(
        [
            lambda z, y: z * np.conj(z * factor + y),
            lambda z, y: (y - z) / (y * 1j + 2),
            lambda z, y: -np.concatenate([z, z[::-1] * y]).T,
            lambda z, y: z.mean(0, keepdims=True) + np.sum(z * y) / z.size,
        ]
    )
    back = dice.choice(["real", "imag", "abs", "irfft"])

    def through(fft, x, y):
        z = arithmetic(getattr(fft, forward)(x, norm=norm), y)
        return fft.irfft(z, 5, norm=norm) if back == "irfft" else getattr(np, back)(z)

    name = f"{forward}, line {arithmetic.__code__.co_firstlineno}, {back} with {norm=}, {factor=}"
    call = traced(
        dice, name, partial(through, fc.fft), {"x": x, "y": y}, Can.DIFFERENTIATE, slack=10
    )
    return call._replace(reference=partial(through, scipy.fft))


GENERATORS = {one_function: 120, spectrum: 12, long_reduction: 5, chain: 30, derivative: 6}
