"""What the two products on Hopper's TMA share: the layers that they take, tiles and maps."""

import math

from fastconv.cuda.planning import products
from fastconv.cuda.planning.gemm import (
    Arithmetic,
    Engine,
    Tile,
    slab_bytes,
    tile_width,
)
from fastconv.cuda.planning.products import Index
from fastconv.cuda.planning.steps import (
    Im2colMap,
    Target,
)
from fastconv.specs.conv import Conv, ConvForward, ConvWeightGradient
from fastconv.specs.counting import ceil_div, power_of_two_from, round_up

ROW_BYTES = 128
BARRIERS_BYTES = 1024
MOST_SLOTS = 16
# A larger one is a linear layer, whose few rows would not repay the packing of its weights.
MOST_POINTWISE_WEIGHTS = 1 << 21

# What an Im2colMap can encode.
MOST_STRIDE = 8
MOST_REACH = {2: 100, 3: 8}  # by the number of axes

# Cycles to bring one row into shared memory, measured on an H200. Blocks share a row of weights.
PIXEL_CYCLES, WEIGHT_CYCLES = 4.4, 2.2

Box = tuple[int, int, int]  # pixels, channels, and the bytes of a value


def stage_depth(channels: int, itemsize: int = 4, groups: int = 1) -> int | None:
    """The channels of a group that a stage takes, or None if no depth suits them."""
    if itemsize == 4:  # fewer than 16 are too little work, unless they are all
        return next((d for d in (32, 24, 16) if channels % d == 0), 8 if channels == 8 else None)
    # TMA fills in what a last stage lacks, unless another group lies there. Starting a stage
    # costs about as much as 32 channels do.
    depths = [d for d in (64, 48, 32, 16) if groups == 1 or channels % d == 0]
    return min(depths, key=lambda d: ceil_div(channels, d) * (d + 32), default=None)


def has_three_close_taps(spec: Conv) -> bool:
    """Whether a kernel row is three neighbouring pixels, which moves on by one."""
    return (spec.cols.kernel, spec.cols.stride, spec.cols.dilation) == (3, 1, 1)


def suits(spec: Conv, target: Target, arithmetic: Arithmetic) -> bool:
    """Whether TMA can feed it. Batch and image size play no part, so new ones compile nothing."""
    if arithmetic.engine != Engine.WARPGROUP or not (target.aligned and spec.channels_last):
        return False
    for axis in spec.axes:
        reach = max(axis.before, axis.after, axis.dilation * (axis.kernel - 1))
        if axis.stride > MOST_STRIDE or reach > MOST_REACH[len(spec.axes)]:
            return False
    channels, filters = spec.channels // spec.groups, spec.filters // spec.groups
    if isinstance(spec, ConvWeightGradient):
        rows, columns = (
            (filters, channels) if products.swaps_operands(spec) else (channels, filters)
        )
        return rows % 16 == 0 and columns % (16 // min(map(target.itemsize, (0, 1)))) == 0
    if products.has_one_tap(spec) and spec.filters * channels > MOST_POINTWISE_WEIGHTS:
        return False
    if target.format(0) not in ("float32", arithmetic.precision):
        return False
    if isinstance(spec, ConvForward):
        return stage_depth(channels, target.itemsize(0), spec.groups) is not None
    one_launch = math.prod(axis.stride for axis in spec.axes) <= 2 ** len(spec.axes)
    return stage_depth(filters, target.itemsize(0), spec.groups) is not None and one_launch


def candidate_tiles(arithmetic: Arithmetic, columns: int) -> list[Tile]:
    """Splitting doubles the registers that sums take, so its tiles are shorter."""
    width = tile_width(columns)
    if width <= 32:
        return [Tile(width, 16)]
    narrow = [Tile(64, 12)] + [Tile(64, 16)] * (arithmetic.precision == "tf32")
    wide = [Tile(128, 8)] if arithmetic.split else [Tile(128, 8), Tile(128, 12)]
    return narrow if width == 64 else wide + narrow[:1]


def slots_offset(tile: Tile) -> int:
    return BARRIERS_BYTES + round_up(slab_bytes(tile), 1024)


def box_channels(wanted: int, itemsize: int) -> int:
    """The width of a box: no more than is wanted, as TMA is slow to fill in missing channels."""
    return min(power_of_two_from(wanted), ROW_BYTES // itemsize)


def grid_map(slot: int, shape: tuple[int, ...], grid: Index, box: Box, halo: int = 0) -> Im2colMap:
    """An im2col map of the pixels of `grid`, with `halo` more after each row."""
    rank, (_, _, y, x, z) = len(shape) - 2, grid.origin
    counts = grid.cols.size + halo, grid.rows.size, grid.planes.size
    steps = grid.cols.step, grid.rows.step, grid.planes.step
    return Im2colMap(slot, shape, (x, y, z)[:rank], counts[:rank], steps[:rank], *box)


def patch_size(pixels: int, halo: int, cols: int, pixel_bytes: int) -> tuple[int, int]:
    """The pixels and bytes that hold a run of pixels, with a halo after each row that it spans."""
    pixels += halo * (1 + ceil_div(pixels - 1, cols))
    return pixels, round_up(pixels * pixel_bytes, 1024)
