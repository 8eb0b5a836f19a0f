"""Depthwise convolution and other small groups, by kernels/depthwise.cu."""

from fastconv.cuda.planning.gemm import add_splits
from fastconv.cuda.planning.steps import NULL, Plan, Target, divisor, even_lanes, program
from fastconv.specs.conv import Conv, ConvForward, ConvInputGradient, ConvWeightGradient
from fastconv.specs.counting import ceil_div
from fastconv.specs.window import Axis, pointwise_axis

THREADS = 128
MAX_GROUP_TAPS = 500  # a block stages 32 groups' taps, in the 64 KB that Turing allows
PASSES = (ConvForward, ConvInputGradient, ConvWeightGradient)


def has_small_groups(spec: Conv) -> bool:
    """Whether groups would leave most of a tensor-core tile empty, and their taps fit registers."""
    taps = spec.rows.kernel * spec.cols.kernel
    return (
        spec.groups > 1
        and max(spec.channels, spec.filters) <= 8 * spec.groups
        and taps <= (81 if spec.channels == spec.groups else 25)
        and spec.taps * spec.filters // spec.groups <= MAX_GROUP_TAPS
        and all(
            a.stride == 1 or (a.stride <= 4 and a.dilation == 1) for a in (spec.rows, spec.cols)
        )
    )


def choose_tile(spec: Conv, target: Target) -> tuple[int, int, int, int]:
    """A thread's input channels, rows and columns, and the blocks that a multiprocessor holds."""
    backward = isinstance(spec, ConvInputGradient)
    strided = spec.rows.stride * spec.cols.stride > 1 and not backward
    # Small windows are bound by memory and want wide loads; large ones want registers for reuse.
    small = spec.rows.kernel * spec.cols.kernel <= 9 and spec.taps <= 81
    if spec.groups == spec.channels == spec.filters and small and target.pack(spec.groups) == 4:
        pack, rows, cols = 4, 2, 2 if strided else 4
    else:
        terms = (spec.filters if backward else spec.channels) // spec.groups
        pack = target.pack(terms) if small else 1
        rows, cols = (2, 4) if strided else (4, 8 if pack == 1 else 4)
    # The rows of a 1-D window share no inputs.
    return (pack, 1, 2 * cols, 3) if spec.rows.kernel == 1 else (pack, rows, cols, 3)


def tiled_axis(axis: Axis, tile: int, backward: bool) -> tuple[int, tuple[int, int, int, int]]:
    """The number of tiles, and the other fields of the kernel's `Axis`."""
    if backward:
        halo = (axis.kernel - 1) // axis.stride * axis.dilation
        fields = (
            axis.out,
            axis.size,
            axis.before // axis.stride - halo,
            -(axis.before % axis.stride),
        )
    else:
        fields = axis.size, axis.out, -axis.before, 0
    return ceil_div(fields[1] - fields[3], tile * axis.dilation) * axis.dilation, fields


def plan_depthwise(
    spec: ConvForward | ConvInputGradient | ConvWeightGradient, target: Target
) -> Plan:
    pack, tile_rows, tile_cols, resident = choose_tile(spec, target)
    backward = isinstance(spec, ConvInputGradient)
    channels, filters = spec.channels // spec.groups, spec.filters // spec.groups
    macros = {"pass": PASSES.index(type(spec)), "pack": pack, "blocks": resident}
    macros |= {"group_channels": channels, "group_filters": filters}
    planes = spec.planes or pointwise_axis()
    macros |= {"volume": spec.planes is not None, "plane_taps": planes.kernel}
    depths = (planes.out, planes.size) if backward else (planes.size, planes.out)
    walk = depths[0], divisor(depths[1]), divisor(planes.stride), planes.dilation, planes.before
    axes, tiles = [], spec.batch * depths[1]
    for name, axis, tile in (("row", spec.rows, tile_rows), ("col", spec.cols, tile_cols)):
        if backward:
            tile = ceil_div(tile, axis.stride) * axis.stride
        count, fields = tiled_axis(axis, tile, backward)
        axes.append((divisor(count), fields))
        tiles *= count
        values = {
            "taps": axis.kernel,
            "stride": axis.stride,
            "dilation": axis.dilation,
            "tile": tile,
        }
        macros |= {f"{name}_{key}": value for key, value in values.items()}

    taps = spec.taps
    size = spec.filters * channels * taps
    sides = (spec.filters, spec.channels) if backward else (spec.channels, spec.filters)
    # As constants, these spare each of a window's loads the arithmetic for its address.
    macros |= {"in_channels": sides[0], "out_channels": sides[1]}
    if channels == filters == 1:  # a block is a cache line wide
        wanted, sector = spec.groups // pack, 32 // target.itemsize(0) // pack
        lanes = even_lanes(wanted, min(4 * sector, 32), sector)
    elif isinstance(spec, ConvWeightGradient):
        wanted, lanes = spec.filters * channels // pack, 32
    else:  # whole groups
        wanted, lanes = sides[1], 32 - 32 % (sides[1] // spec.groups)
    lanes = min(lanes, wanted)
    slabs, jobs = ceil_div(wanted, lanes), ceil_div(tiles, THREADS // lanes)
    if isinstance(spec, ConvWeightGradient):  # a block sums one plane of the taps
        slabs *= planes.kernel
    # Every block fetches the taps, or leaves a partial gradient, so there is one wave of them.
    rows = ceil_div(jobs, ceil_div(jobs, max(resident * target.processors // slabs, 1)))

    plan = Plan("depthwise" if channels == 1 else "small groups")
    if isinstance(spec, ConvWeightGradient):
        activation, reads = None, (1, 0, NULL, NULL)
        staged = THREADS * pack * taps // planes.kernel
        result = plan.reserve(4 * rows * size)
    else:
        activation, reads, result = spec.activation, (0, 1, 2, 3), 4
        outputs = max(lanes * pack, 32) if channels == filters == 1 else 32  # of a block
        staged = ceil_div(outputs * spec.groups, sides[1]) * filters * (channels * taps | 1)
    strides = (1, channels) if spec.weights_channels_last else (taps, 1)
    types = target.types(a=reads[0], b=reads[1], residual=reads[3], c=result)
    code = program("depthwise.cu", activation, **macros, **types)
    plan.launch(
        code,
        "depthwise",
        grid=(slabs, rows),
        block=(lanes, THREADS // lanes),
        shared_bytes=4 * staged,
        reads=reads,
        writes=(result,),
        parameters=(axes, walk, tiles, strides, activation),
    )
    if isinstance(spec, ConvWeightGradient):
        slots = result, NULL, 2 if spec.accumulate else NULL, 2
        add_splits(plan, target, code, size, rows, slots)
    return plan
