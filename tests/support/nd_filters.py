"""Random calls of `fastconv.ndimage`, and the right answers by SciPy."""

import inspect
from unittest import mock

import numpy as np
import scipy.ndimage
from scipy.ndimage import _filters
from signals import TOLERANCE
from targets import to_host

import fastconv as fc

NAMES = fc.ndimage.__all__
MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
GPU_TYPES = "BHhf"
WEIGHTED = [name for name in NAMES if name.startswith("co")]
SMOOTHING = [name for name in NAMES if name in WEIGHTED or "_filter" in name]


def pixels(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "fc":
        values = rng.normal(20, 50, shape)
        return (values + 1j * rng.normal(0, 50, shape) if dtype.kind == "c" else values).astype(
            dtype
        )
    return (
        rng.integers(-(2**15), 2**15, shape).astype(dtype)
        if dtype.kind != "b"
        else rng.random(shape) < 0.5
    )


def random_options(dice, name, ndim, widest=7):
    """The function's own arguments. `dice` is a `random.Random`."""
    axes = dice.sample(range(ndim), dice.randint(1, ndim))
    options = {"mode": dice.choice(MODES), "cval": dice.choice([0, 0, 5, -2.5])}
    if name.endswith("1d") or name in ("sobel", "prewitt"):
        axes, options["axis"] = axes[:1], axes[0] - ndim * dice.randint(0, 1)
    elif dice.random() < 0.5:
        options["axes"] = axes = sorted(axes) if name in WEIGHTED else axes
    else:
        axes = range(ndim)

    def each(draw):
        return draw(0) if name.endswith("1d") else [draw(n) for n in range(len(axes))]

    if name in WEIGHTED or name.startswith("uniform"):
        longest = widest if name not in ("convolve", "correlate") else max(widest // len(axes), 3)
        sizes = [dice.randint(1, longest) for _ in axes]
        options["origin"] = each(lambda n: dice.randint(-(sizes[n] // 2), (sizes[n] - 1) // 2))
        if name in WEIGHTED:
            weights = [
                dice.choice([-1, 1, 1, 1]) * dice.uniform(0.1, 1) for _ in np.ndindex(*sizes)
            ]
            options["weights"] = np.reshape(weights, sizes)
        else:
            options["size"] = each(lambda n: sizes[n])
    elif name.startswith("gaussian_filter"):
        options |= {"sigma": each(lambda n: dice.uniform(0.3, widest / 6)), "truncate": 3}
        options["order"] = each(lambda n: dice.choice([0, 0, 0, 1, 2, 3]))
    elif name.startswith("gaussian"):
        options |= {"sigma": dice.uniform(0.5, widest / 6), "truncate": 3}
    if name in ("gaussian_filter", "uniform_filter", "laplace") and dice.random() < 0.3:
        options["mode"] = each(lambda n: dice.choice(MODES))
    return options


def _cutting(function):
    def one_pass(input, *arguments, **options):
        bound = inspect.signature(function).bind(input, *arguments, **options).arguments
        output = _filters._ni_support._get_output(bound.pop("output", None), input)
        exact = function(**bound | {"input": np.asarray(input, float)})
        narrow = np.asarray(bound.get("weights", 0)).dtype == np.float32
        near = abs(exact - exact.round()) < 1e-9 + narrow * 2**-23 * abs(exact)
        output[...] = np.where(near, exact.round(), exact).astype(np.int64)
        return output

    return one_pass


def truncated(name, input, output=None, **options):
    """SciPy's integers, except that a pass's sum within rounding error of one counts as it."""
    passes = {
        each: _cutting(getattr(_filters, each))
        for each in ("correlate1d", "uniform_filter1d", "correlate", "convolve")
    }
    with mock.patch.multiple(_filters, **passes), np.errstate(invalid="ignore"):
        return getattr(_filters, name)(input, output=output, **options)


def exact(name, input, nan_policy="propagate", **options):
    function, wide = getattr(scipy.ndimage, name), input.astype(np.result_type(input, float))
    if nan_policy == "propagate":
        return function(wide, **options)
    missing = np.isnan(wide)
    used = function(1.0 - missing, **options | {"cval": 1})
    gain = function(np.ones(wide.shape), **options | {"cval": 1})
    with np.errstate(all="ignore"):
        scaled = function(np.where(missing, 0, wide), **options) * gain / used
    return np.where(abs(used) < 1e-13, np.nan, scaled)


def on_device(device, name, x, **options):
    """The input keeps its memory order. Weights stay on the host."""
    order = np.argsort([-abs(stride) for stride in x.strides], stable=True)
    if device != "cpu":
        x = fc.asarray(x.transpose(order).copy(), device=device).transpose(
            np.argsort(order).tolist()
        )
    return to_host(getattr(fc.ndimage, name)(x, **options))


def allowed_error(name, x, expected, dtype, options):
    """For each pixel of a result of this type, before any rounding to an integer."""
    gain = (
        abs(options["weights"]).sum() if name in WEIGHTED else 4**x.ndim if "_f" not in name else 4
    )
    size = gain * np.nanmax(abs(x.astype(expected.dtype)), initial=5)
    size = np.nanmax(abs(expected), initial=size)
    return TOLERANCE["d" if dtype.char in "dD" else "f"] * size / 20


def check(device, name, x, output=None, cast="truncate", **options):
    got = on_device(device, name, x, output=output, cast=cast, **options)
    note = f"{name} of {x.dtype}{x.shape}, strides {x.strides}, to {output} by {cast}: {options}"
    assert (got.shape, got.dtype) == (x.shape, np.dtype(output or x.dtype)), note
    if got.dtype.kind not in "fc" and cast == "truncate":
        np.testing.assert_array_equal(got, truncated(name, x, output, **options), note)
        return
    expected = exact(name, x, **options)
    allowed = allowed_error(name, x, expected, got.dtype, options)
    if got.dtype.kind not in "fc":
        limits = np.iinfo(got.dtype)
        expected, allowed = np.nan_to_num(expected).clip(limits.min, limits.max), allowed + 0.5
    np.testing.assert_allclose(got, expected, rtol=0, atol=allowed, err_msg=note)


def check_random_calls(device, dice, count, types=GPU_TYPES, longest=40, widest=7):
    rng = np.random.default_rng(dice.getrandbits(32))
    for _ in range(count):
        name, ndim = dice.choice(NAMES), dice.randint(1, 4)
        shape = [dice.choice([1, 2, 3, 9, dice.randint(1, longest)]) for _ in range(ndim)]
        while np.prod(shape) > 4 * longest**2:
            shape[np.argmax(shape)] //= 2
        x = pixels(rng, shape, dice.choice(types))
        if dice.random() < 0.3:
            x = x.transpose(dice.sample(range(ndim), ndim))
        options = random_options(dice, name, ndim, widest)
        output, cast = dice.choice([None, None, *types]), dice.choice(["truncate", "round"])
        is_float = np.dtype(output or x.dtype).kind == "f"
        if name in SMOOTHING and x.dtype.kind == "f" and dice.random() < 0.5:
            x[rng.random(x.shape) < 0.3] = np.nan
            cast = "round"
            options |= {key: abs(options[key]) for key in options.keys() & {"weights"}}
            options.pop("order", None)
            if not name.startswith("uniform"):  # SciPy's running sums never forget a NaN.
                options["nan_policy"] = dice.choice(["omit", "propagate"]) if is_float else "omit"
            else:
                options["nan_policy"] = "omit"
        check(device, name, x, output, cast, **options)
