"""Convolution and its input gradient on Hopper's TMA, by kernels/tma_correlate.cu."""

import math
from typing import NamedTuple

from fastconv.cuda.planning import products
from fastconv.cuda.planning.gemm import (
    Arithmetic,
    GemmKernel,
    Tile,
    add_tiles,
    choose_tiling,
    gemm_program,
)
from fastconv.cuda.planning.products import DEPTH, Digit, Index, Product
from fastconv.cuda.planning.steps import (
    NULL,
    Im2colMap,
    Plan,
    Target,
    TiledMap,
    divisor,
)
from fastconv.cuda.planning.tma import (
    BARRIERS_BYTES,
    MOST_SLOTS,
    PIXEL_CYCLES,
    ROW_BYTES,
    WEIGHT_CYCLES,
    box_channels,
    candidate_tiles,
    grid_map,
    has_three_close_taps,
    patch_size,
    slots_offset,
    stage_depth,
)
from fastconv.specs.conv import Conv, ConvForward, ConvInputGradient
from fastconv.specs.counting import ceil_div, round_up

MOST_HALO = 32

# The direct epilogue is unrolled, so it would take seconds to compile with a long activation.
PIECEWISE = ("relu", "relu6", "leaky_relu", "hardsigmoid", "hardswish")


def correlation_tiles(arithmetic: Arithmetic, columns: int) -> list[Tile]:
    """Unsplit products have the registers for 192 columns, which pays where 128 leaves more over.

    A tile of one warpgroup spreads a small layer over the card, without a second launch.
    """
    wider = not arithmetic.split and -columns % 192 < -columns % 128
    return (
        candidate_tiles(arithmetic, columns)
        + [Tile(192, 12)] * wider
        + [Tile(64, 4)] * (columns > 32)
    )


def product_cycles(arithmetic: Arithmetic, tile: Tile, depth: int) -> float:
    """For one stage, fitted to an H200's times."""
    words = 8 * arithmetic.steps(depth)
    if arithmetic.split:  # which keeps the tensor cores seven tenths busy, in all but small tiles
        busy = tile.warps * tile.width * words / 32
        return max(1.4 * busy, 250 + busy + tile.warps * words / 4)
    return 150 + tile.warps * (tile.width + 46) * words / 86


def _with_forward_taps(m: Index, k: Index, depth: int) -> tuple[Index, Index]:
    """The same product with taps down and right of m's pixel, and `depth` channels a stage."""
    a, other, *_ = k.origin
    corner, digits = list(m.origin), []
    for place, digit in enumerate((k.rows, k.cols, k.planes), 2):
        if digit.step < 0:
            last = max(digit.size - 1, 0)
            a, other = a + last * digit.a, other + last * digit.other
            corner[place] += last * digit.step
            digit = Digit(digit.size, -digit.a, -digit.other, -digit.step)
        digits.append(digit)
    if not k.length:  # nothing is read, but the map must be valid
        corner[2:] = 0, 0, 0
    channel = k.inner
    chunks = Digit(
        ceil_div(k.outer.size * channel.size, depth), depth * channel.a, depth * channel.other
    )
    rows, cols, planes = digits
    return (
        m._replace(origin=tuple(corner)),
        Index(chunks, rows, cols, channel._replace(size=depth), (a, other, 0, 0, 0), planes),
    )


def _shared_run(m: Index, k: Index, stage_taps: int) -> tuple[int, int]:
    """The taps that share a patch, and the pixels that this adds to each of its rows."""
    halo = (k.cols.size - 1) * k.cols.step
    shares = m.cols.step == 1 and 0 < halo <= min(m.cols.size // 2, MOST_HALO)
    return (k.cols.size, halo) if shares or stage_taps > 1 else (1, 0)


def _stage_taps(spec: Conv, product: Product, itemsize: int, depth: int) -> int:
    """A whole kernel row, if the registers hold its fragments beside the sums."""
    small = depth * itemsize <= 64 and product.columns <= 128 // itemsize
    return 3 if small and spec.groups == 1 and has_three_close_taps(spec) else 1


class Sweep(NamedTuple):
    """The kernel's `Sweep`, less its last field."""

    halo: int
    patch_pixels: int
    patch_bytes: int
    patches: int
    slots: int

    def nbytes(self, b_bytes: int) -> int:
        return self.patches * self.patch_bytes + self.slots * b_bytes


def _sweeps(m: Index, k: Index, tile: Tile, pixel_bytes: int, stage_taps: int) -> list[Sweep]:
    """The ways to run a phase, with the most slots first."""
    run, halo = _shared_run(m, k, stage_taps)
    patch = patch_size(tile.rows, halo, m.cols.size, pixel_bytes)
    return [
        Sweep(halo, *patch, 1 + ceil_div(slots - 1, run // stage_taps), slots)
        for slots in range(MOST_SLOTS, 1, -1)
    ]


def _pack_weights(
    plan: Plan, kernel: GemmKernel, product: Product, group_columns: int, channels: int
) -> tuple[int, list[int]]:
    """Returns their slot, and each phase's first stage among them."""
    columns = product.groups * group_columns
    # Without the image's strides, a frozen layer packs its weights once for all sizes.
    terms = [k.only_other() for _, k in product.phases]
    stages = [k.length // k.inner.size for k in terms]
    most = product.phases_per_launch
    firsts = [sum(stages[:phase]) for phase in range(most)]
    row_bytes = kernel.arithmetic.row_bytes(terms[0].inner.size)
    packed = plan.reserve(sum(stages) * kernel.arithmetic.planes * columns * row_bytes)
    plan.packs_weights = True
    plan.launch(
        kernel.code,
        "pack",
        grid=(max(*stages, 1) * ceil_div(columns, 32), len(terms)),
        block=2 * row_bytes,
        reads=(1,),
        writes=(packed,),
        parameters=(
            [k.fields() for k in (terms * most)[:most]],
            (firsts, divisor(group_columns), product.columns, columns),
            (product.group_strides[1], product.b_column, channels),
        ),
    )
    return packed, firsts


def _reads_raw_weights(spec: Conv, arithmetic: Arithmetic) -> bool:
    """Whether a stage's weights already lie side by side, and need nothing but rounding."""
    in_order = isinstance(spec, ConvForward) and (spec.weights_channels_last or spec.taps == 1)
    return in_order and arithmetic.precision == "tf32" and math.prod(spec.weight_shape[1:]) >= DEPTH


def _column_run(product: Product, target: Target, tiles: list[Tile]) -> int:
    """The columns that a lane of the direct epilogue stores at once, or 0 if it cannot be used."""
    run = min(16 // target.itemsize(4), *(tile.width // 4 for tile in tiles))
    name = product.activation.name if product.activation else "relu"
    short = name in PIECEWISE or (target.itemsize(4) == 2 and name in ("silu", "sigmoid"))
    return run if short and product.columns % run == 0 else 0


def plan_correlation(
    spec: ConvForward | ConvInputGradient, target: Target, arithmetic: Arithmetic
) -> Plan:
    if isinstance(spec, ConvForward):
        shape = spec.input_shape
        product = products.forward(spec, target, spec.weights_channels_last)
    else:
        shape = spec.output_shape
        product = products.input_gradient(spec, target, spec.weights_channels_last)
    itemsize = target.itemsize(0)
    depth = stage_depth(shape[1] // spec.groups, itemsize, spec.groups)
    assert depth
    if arithmetic.itemsize == 2 and depth % 16:  # which is the depth of one 16-bit product
        arithmetic = arithmetic._replace(precision="tf32")
    product = product._replace(phases=[_with_forward_taps(m, k, depth) for m, k in product.phases])
    taps = _stage_taps(spec, product, itemsize, depth)
    tiles = correlation_tiles(arithmetic, product.columns)
    if taps > 1 and arithmetic.split:  # which triples the registers that fragments take
        tiles = [tile._replace(warps=12) for tile in tiles]
    raw = taps == 1 and _reads_raw_weights(spec, arithmetic)
    column_run = 0 if raw else _column_run(product, target, tiles)
    types = target.types(a=0, residual=3, c=4)
    macros = {"raw_weights": raw, "column_run": column_run, "stage_taps": taps}
    code = gemm_program("tma_correlate.cu", arithmetic, product, tiles, types, depth, **macros)
    kernel = GemmKernel("tma gemm", code, arithmetic, tiles)
    run, _ = _shared_run(*product.phases[0], taps)
    channels = box_channels(depth, itemsize)
    column_bytes = arithmetic.planes * arithmetic.row_bytes(depth)

    def cycles(tile: Tile) -> float:
        copies = (
            PIXEL_CYCLES * tile.rows + WEIGHT_CYCLES * run * tile.width * column_bytes / ROW_BYTES
        )
        return max(copies, run // taps * product_cycles(arithmetic, tile, taps * depth))

    plan = Plan()
    group_columns = max(round_up(product.columns, tile.width) for tile in tiles)
    widths = group_columns, product.groups * group_columns
    packed, firsts = NULL, [0] * product.phases_per_launch
    if not raw:
        packed, firsts = _pack_weights(
            plan, kernel, product, group_columns, shape[1] // spec.groups
        )
    tiling = choose_tiling(target, product, tiles, run * depth, cycles)
    offset = BARRIERS_BYTES if column_run else slots_offset(tiling.tile)
    b_bytes = taps * tiling.tile.width * column_bytes
    sweeps = [
        next(
            s
            for s in _sweeps(m, k, tiling.tile, channels * itemsize, taps)
            if offset + s.nbytes(b_bytes) <= target.shared_bytes
        )
        for m, k in product.phases
    ]
    maps: list[Im2colMap | TiledMap] = [
        grid_map(0, shape, m, (sweep.patch_pixels, channels, itemsize), sweep.halo)
        for (m, _), sweep in zip(product.phases, sweeps, strict=True)
    ]
    if raw:
        maps.append(
            TiledMap(1, (spec.filters, math.prod(spec.weight_shape[1:])), tiling.tile.width)
        )
    add_tiles(
        plan,
        target,
        kernel,
        product,
        tiling,
        (0, 1, 2, 3, 4),
        shared_bytes=offset + max(sweep.nbytes(b_bytes) for sweep in sweeps),
        more_reads=(packed,),
        more_fields=(list(zip(sweeps * len(firsts), firsts, strict=False)), offset, widths),
        maps=tuple(maps),
    )
    return plan
