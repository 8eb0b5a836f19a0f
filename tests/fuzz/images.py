"""Calls of `fastconv.ndimage`, which SciPy judges."""

from functools import partial

import nd_filters
import numpy as np
import scipy.ndimage

import fastconv as fc
from fuzz.arguments import disguise
from fuzz.bounds import FuzzFailure
from fuzz.dice import Call, Can


def image_filter(dice, longest=None, widest=7):
    name, ndim = dice.choice(nd_filters.NAMES), dice.randint(1, 3)
    shape = dice.shape(ndim, usual=9, rare=(200, 50, 20)[ndim - 1])
    shape = tuple(dice.randint(1, longest[ndim - 1]) for _ in shape) if longest else shape
    x = dice.array(*shape, others="fdF")
    if dice.chance(0.25):
        x = nd_filters.pixels(dice.numpy, x.shape, dice.choice("BHh"))
    options = nd_filters.random_options(dice, name, ndim, widest)
    if "weights" in options:
        shape = [min(side, (widest, 30, 7)[ndim - 1]) for side in options["weights"].shape]
        options |= {"origin": 0} if tuple(shape) != options["weights"].shape else {}
        options["weights"] = dice.array(*shape, others="fd")
    if name.startswith("gaussian") and dice.chance(0.2):
        options["radius"] = dice.randint(0, widest)
        del options["truncate"]

    # SciPy's own arithmetic overflows on a uint8 scalar, and so do its casts of a huge fill.
    fixed = {"cval": options.pop("cval")} if x.dtype.kind in "iu" else {}

    def reference(input, **options):
        options = {k: int(v) if type(v) in (np.uint8, bool) else v for k, v in options.items()}
        if type(options.get("axes")) is int:  # SciPy mistakes a lone negative axis.
            options["axes"] = (options["axes"],)
        if np.asarray(input).dtype.kind in "iu" and not np.iscomplexobj(options.get("weights")):
            return nd_filters.truncated(name, np.asarray(input), **options, **fixed)
        function, cval = getattr(scipy.ndimage, name), options.get("cval")
        if name.startswith("uniform") and isinstance(cval, float) and not np.isfinite(cval):
            # SciPy's running sums would carry it past its windows.
            reached = function(np.zeros(np.shape(input)), **options | {"cval": 1}) > 1e-9
            return np.where(reached, cval, function(input, **options | {"cval": 0}))
        return function(input, **options, **fixed)

    ours = partial(getattr(fc.ndimage, name), **fixed)
    can = Can.TRACE if x.dtype.kind == "f" else Can.REPEAT
    return Call(name, ours, reference, {"input": x} | options, can, like_scipy=True)


def wide_filter(dice):
    """It is large enough for tiles, interpolated Gaussians and the FFT."""
    return image_filter(dice, longest=(5000, 180, 30), widest=dice.choice([7, 30, 150]))


def converting_filter(dice):
    """`output`, `cast` and `nan_policy`, which SciPy lacks or treats otherwise."""
    name, ndim = dice.choice(nd_filters.NAMES), dice.randint(1, 3)
    types = nd_filters.GPU_TYPES + "di" * (dice.device == "cpu")
    shape = dice.shape(ndim, usual=9, rare=(300, 70, 20)[ndim - 1], empty=0)
    x = nd_filters.pixels(dice.numpy, shape, dice.choice(types))
    options = nd_filters.random_options(dice, name, ndim) | {"nan_policy": "propagate"}
    if name in nd_filters.SMOOTHING and x.dtype.kind == "f" and dice.chance(0.6):
        x[dice.numpy.random(shape) < 0.2] = np.nan
        options |= {key: abs(options[key]) for key in options.keys() & {"weights"}}
        options |= {"nan_policy": "omit"} | dict.fromkeys(options.keys() & {"order"}, 0)
    dtype = np.dtype(dice.choice(types))
    output = disguise(dice, np.ones(shape, dtype), written=True) if dice.chance(0.5) else dtype
    exact = nd_filters.exact(name, x, **options)
    if dtype.kind != "f":
        exact = np.nan_to_num(exact).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    allowed = nd_filters.allowed_error(name, x, exact, dtype, options) + 0.5 * (dtype.kind != "f")

    def ours(cast):
        """Rounding may go either way at a tie, so this gives where the result is near enough."""
        given = disguise(dice, x)
        y = getattr(fc.ndimage, name)(given, output=output, cast=cast, **options)
        got = fc.asarray(y if output is dtype else output, device="cpu")
        if got.dtype.newbyteorder("=") != dtype:
            raise FuzzFailure(f"got {got.dtype}")
        return np.isclose(got, exact, rtol=0, atol=allowed, equal_nan=True)

    described = f"{name} of {x.dtype}{shape} into {dtype} by {options}"
    right = np.ones(shape, bool)
    return Call(
        described, ours, lambda cast: right, {"cast": "round"}, Can.NOTHING, like_scipy=True
    )


GENERATORS = {image_filter: 90, converting_filter: 25, wide_filter: 4}
