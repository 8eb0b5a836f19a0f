"""How near to its oracle a result must be."""

import numpy as np

import fastconv as fc
from fastconv.selftest.case import l2_norm
from fuzz.dice import Can

TOLERANCES = {"e": 2e-3, "f": 1e-5, "d": 1e-12, "g": 1e-12}
PRECISIONS = {"tf32": 2e-3, "fp16": 2e-3, "bf16": 1e-2}


class FuzzFailure(Exception):
    pass


def flatten(results):
    """The arrays in nested tuples and lists, leaving out None."""
    if isinstance(results, tuple | list):
        return [array for item in results for array in flatten(item)]
    return [] if results is None else [results]


def rounding(dice, call, backward=False):
    """The error that the `precision` option permits this call."""
    precision = dice.options.get("precision")
    if precision is None or Can.ROUND not in call.can:
        return 0
    return PRECISIONS["bf16" if backward and precision == "fp16" else precision]


def compare(got, expected, dtype, slack, bound=0):
    """`bound` is the least tolerance, for a result that was computed in a coarser type."""
    if np.size(expected) > 2**32 and got.shape == expected.shape:  # Only a broadcast is so large.
        corner = (slice(9),) * got.ndim
        got, expected = got[corner], expected[corner]
    got = got.numpy() if isinstance(got, fc.Array) else np.asarray(got)
    if got.shape != np.shape(expected) or (dtype and got.dtype.newbyteorder("=") != dtype):
        raise FuzzFailure(f"got {got.dtype}{got.shape}, expected {dtype}{np.shape(expected)}")
    if got.dtype == object:
        got = got.astype(np.complex64)
    if got.dtype.kind not in "fc":
        if not np.array_equal(got, expected):
            raise FuzzFailure("integers differ")
        return
    finite = np.isfinite(np.asarray(expected).astype(got.dtype))
    if not np.array_equal(np.isfinite(got), finite):
        raise FuzzFailure("NaN or Inf in the wrong places")
    wanted = np.asarray(expected, complex)[finite]
    # Inputs are near 1, so a few such terms stand in where a sum cancels.
    scale = max(l2_norm(wanted), 4 * wanted.size**0.5)
    error = l2_norm(got[finite] - wanted)
    if error > slack * max(TOLERANCES[got.dtype.char.lower()], bound) * scale:
        raise FuzzFailure(f"relative error {error / scale:.1e}")
