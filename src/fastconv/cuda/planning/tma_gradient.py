"""The weight gradient on Hopper's TMA, by kernels/tma_gradient.cu."""

import math

from fastconv.cuda.planning import products
from fastconv.cuda.planning.convert import add_convert
from fastconv.cuda.planning.gemm import (
    Arithmetic,
    GemmKernel,
    Tile,
    add_tiles,
    choose_tiling,
    gemm_program,
)
from fastconv.cuda.planning.products import ALoads, Digit, Index, Product
from fastconv.cuda.planning.steps import (
    C_TYPES,
    NULL,
    Plan,
    Target,
)
from fastconv.cuda.planning.tma import (
    MOST_SLOTS,
    PIXEL_CYCLES,
    ROW_BYTES,
    box_channels,
    candidate_tiles,
    grid_map,
    has_three_close_taps,
    patch_size,
    slots_offset,
)
from fastconv.specs.conv import ConvWeightGradient

# Rounding floats in a pass of their own repays a weight gradient whose products are this many
# times the values that it reads.
LEAST_REUSE = 500


def _gradient_arithmetic(
    spec: ConvWeightGradient, target: Target, arithmetic: Arithmetic, product: Product
) -> Arithmetic:
    """TF32 in place of 16 bits, where both operands are floats that are not worth rounding."""
    if arithmetic.itemsize == 4 or 2 in map(target.itemsize, (0, 1)):
        return arithmetic
    read = spec.channels * math.prod(axis.stride for axis in spec.axes) + spec.filters
    repays = math.prod(spec.weight_shape) >= LEAST_REUSE * read and product.columns % 8 == 0
    return arithmetic if repays else arithmetic._replace(precision="tf32")


def _rounded(plan: Plan, target: Target, arithmetic: Arithmetic, slot: int, count: int) -> int:
    """The slot of an operand in the type that the products read, as TMA does not convert."""
    if arithmetic.itemsize == 4 or target.format(slot) == arithmetic.precision:
        return slot
    rounded = plan.reserve(2 * count)
    add_convert(plan, count, (target.format(slot), arithmetic.precision), (slot, rounded))
    return rounded


def _by_box(m: Index, channels: int) -> Index:
    """The same rows, with every tap of a box's channels before the next box's."""
    size, a, other, _ = m.inner
    return m._replace(
        outer=Digit(size // channels, channels * a, channels * other),
        inner=Digit(channels, a, other),
    )


def plan_weight_gradient(spec: ConvWeightGradient, target: Target, arithmetic: Arithmetic) -> Plan:
    product = products.weight_gradient(spec, target)
    assert product.a_loads == ALoads.TWO_M
    arithmetic = _gradient_arithmetic(spec, target, arithmetic, product)
    itemsize = arithmetic.itemsize
    depth = ROW_BYTES // itemsize
    if itemsize == 2:  # ldmatrix gives a lane the tensor cores' own two rows
        product = product._replace(a_loads=ALoads.SCALARS)
    ((m, k),) = product.phases
    a_channels = math.gcd(m.inner.size, depth)
    product = product._replace(phases=[(_by_box(m, a_channels), k)])
    tiles = candidate_tiles(arithmetic, max(product.columns, 32 // itemsize))
    # Three taps share a box in tiles of twelve warps, which have no registers for wide split sums.
    too_wide = arithmetic.split and product.columns > 64
    taps = 3 if has_three_close_taps(spec) and not too_wide else 1
    if taps > 1:
        tiles = list(dict.fromkeys(tile._replace(warps=12) for tile in tiles))
    types = dict.fromkeys(("type_a", "type_b"), C_TYPES[arithmetic.precision])
    macros = {"box_warps": a_channels // 16, "box_taps": taps}
    code = gemm_program("tma_gradient.cu", arithmetic, product, tiles, types, depth, **macros)

    def cycles(tile: Tile) -> float:
        return PIXEL_CYCLES * (tile.rows + tile.width) * (1.35 if arithmetic.split else 1)

    tiling = choose_tiling(target, product, tiles, depth, cycles)
    offset = slots_offset(tiling.tile)
    box_pixels, box_bytes = patch_size(depth, taps - 1, k.cols.size, a_channels * itemsize)
    b_bytes = max(arithmetic.planes * tiling.tile.width, 16) * ROW_BYTES
    slot_bytes = tiling.tile.rows // (taps * a_channels) * box_bytes + b_bytes
    slots = min((target.shared_bytes - offset) // slot_bytes, MOST_SLOTS)
    windows = products.pixels(spec, products.dense_strides(spec.output_shape, True))
    cols, rows, planes = (Digit(digit.size, step=1) for digit in windows.digits[1:4])
    results = Index(rows=rows, cols=cols, planes=planes)
    plan = Plan()
    grad, x = (
        (_rounded(plan, target, arithmetic, slot, math.prod(shape)), shape, grid)
        for slot, (shape, grid) in enumerate(
            [(spec.output_shape, results), (spec.input_shape, windows)]
        )
    )
    first, second = (grad, x) if products.swaps_operands(spec) else (x, grad)
    a = grid_map(*first, (box_pixels, a_channels, itemsize), taps - 1)
    b = grid_map(*second, (depth, box_channels(max(tiling.tile.width, 16), itemsize), itemsize))
    add_tiles(
        plan,
        target,
        GemmKernel("tma gemm", code, arithmetic, tiles),
        product,
        tiling,
        (a.slot, b.slot, NULL, 2 if spec.accumulate else NULL, 2),
        shared_bytes=offset + slots * slot_bytes,
        more_fields=(offset, slots, box_pixels, box_bytes, (*b.steps, 1)[:3]),
        maps=(a, b),
    )
    return plan
