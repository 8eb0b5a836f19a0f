"""Which of the CPU's units multiplies bf16, when `precision="bf16"` allows that."""

import functools
import os
from importlib import import_module
from importlib.util import find_spec

from fastconv.cpu.loops.runtime import get_isa
from fastconv.cpu.tiling import Bf16Unit
from fastconv.specs.conv import Conv
from fastconv.specs.counting import ceil_div
from fastconv.specs.matmul import Matmul

_MODULE = "fastconv.cpu.loops.bf16"
# From its caches, a core to itself reaches 5 to 7. One that a hyperthread shares reaches about 2.
AMX_RATE = 4
MARGIN = 0.9  # by which bf16 has to win, since it costs accuracy

# Measured costs, in units of one vector multiplication.
_ROUNDING_CYCLES = 5  # to make one vector of pairs
_TRANSPOSING_CYCLES = 20  # the same, from the other memory order
_LATENCY_BOUND = 1.5  # a tile one vector wide has too few sums to keep the multipliers busy


def avx512() -> Bf16Unit | None:
    """None, as for `amx`, if the build or the machine lacks it."""
    table = find_spec(_MODULE) and import_module(_MODULE).avx512_table()
    if not table:
        return None
    return Bf16Unit("AVX512-BF16", table, 1, import_module(_MODULE).winograd_table())


def amx() -> Bf16Unit | None:
    table = find_spec(_MODULE) and import_module(_MODULE).amx_table()
    return Bf16Unit("AMX-BF16", table, AMX_RATE) if table else None


@functools.cache
def best_unit() -> Bf16Unit | None:
    """This waits for its first use, since permission for AMX makes signal stacks larger."""
    allowed = os.environ.get("FASTCONV_AMX", "").strip() != "0"
    if allowed and (tiles := amx()):
        return tiles
    vectors = avx512()
    return vectors if vectors and import_module(_MODULE).avx512_pays() else None


def active_unit() -> Bf16Unit | None:
    """Both units share AVX-512's blocks and epilogues."""
    return best_unit() if get_isa() == "avx512" else None


def unit_for(spec: Conv | Matmul) -> Bf16Unit | None:
    """A direct algorithm promises to multiply the given values, so it never rounds them."""
    allowed = spec.precision == "bf16" and spec.algorithm == "auto" and spec.dtype.itemsize == 4
    return active_unit() if allowed else None


def cycles(unit: Bf16Unit, pairs: float, columns: int, rounded: float, transposed: float) -> float:
    """To multiply so many of a's pairs by b, and to make so many vectors of them in each way."""
    products = pairs * max(_LATENCY_BOUND, ceil_div(columns, 16)) / unit.rate
    packing = _ROUNDING_CYCLES * rounded + _TRANSPOSING_CYCLES * transposed
    return products + packing * ceil_div(columns, 256)  # each task rounds a for itself
