"""Layers of few channels, by kernels/patch_correlate.cu and kernels/patch_gradient.cu."""

import math
from typing import NamedTuple

from fastconv.cuda.planning import products
from fastconv.cuda.planning.gemm import LONGEST_SPAN, Arithmetic, Engine, add_splits, tile_width
from fastconv.cuda.planning.steps import (
    MAX_ELEMENTS,
    MAX_GRID_ROWS,
    NULL,
    Plan,
    Target,
    divisor,
    program,
)
from fastconv.specs.conv import Conv, ConvForward, ConvInputGradient, ConvWeightGradient
from fastconv.specs.counting import ceil_div, round_up
from fastconv.specs.window import Axis

COLS = 16  # of a tile
MOST_STEM_CHANNELS = 4
MOST_TAPS = 7  # along one axis, since a stage takes a whole column of the window
MOST_TERMS = 200  # of a window, whose weights stay in shared memory
MOST_GRADIENT_SUMS = 80  # in one lane's registers


class Window(NamedTuple):
    """A pass as a correlation, with the channels and filters of one group."""

    rows: Axis
    cols: Axis
    channels: int
    filters: int

    @classmethod
    def of(cls, spec: Conv) -> "Window":
        channels, filters = spec.channels // spec.groups, spec.filters // spec.groups
        if isinstance(spec, ConvInputGradient):
            return cls(_reversed(spec.rows), _reversed(spec.cols), filters, channels)
        return cls(spec.rows, spec.cols, channels, filters)

    @property
    def terms(self) -> int:
        return self.rows.kernel * self.cols.kernel * self.channels

    @property
    def is_stem(self) -> bool:
        return self.channels <= MOST_STEM_CHANNELS

    def pixel_pitch(self, groups: int) -> int:
        """In a patch. A stem's pixels touch, so that its terms run on from one to the next."""
        return self.channels if self.is_stem else _pitch(groups * self.channels, self.cols.stride)

    def patch_bytes(self, rows: int, groups: int) -> int:
        sides = zip((rows, COLS), (self.rows, self.cols), strict=True)
        pixels = math.prod((count - 1) * axis.stride + axis.kernel for count, axis in sides)
        return round_up(4 * pixels * self.pixel_pitch(groups), 16)


class Cut(NamedTuple):
    """A warp's tile of `rows`, and a block's slab of `groups` with `width` filters of each."""

    rows: int
    groups: int
    width: int
    warps: int
    warp_bytes: int
    weights_bytes: int = 0


def _reversed(axis: Axis) -> Axis:
    """The axis of an input gradient at stride 1, whose taps run backwards."""
    before, after = (axis.kernel - 1 - padding for padding in (axis.before, axis.after))
    return Axis(axis.out, axis.size, axis.kernel, 1, 1, before, after)


def _pitch(channels: int, stride: int = 1) -> int:
    """From pixel to pixel, so that four neighbouring windows lie in different banks."""
    return next(pitch for pitch in range(channels, channels + 16, 4) if stride * pitch % 16 == 8)


def _suits(spec: Conv, target: Target, arithmetic: Arithmetic) -> bool:
    image = 1 if isinstance(spec, ConvWeightGradient) else 0
    readable = spec.channels_last and target.aligned and target.itemsize(image) == 4
    if arithmetic.engine == Engine.PLAIN or spec.planes or not readable:
        return False
    most_stride = 1 if isinstance(spec, ConvInputGradient) else 2
    for axis in spec.axes:
        if axis.dilation > 1 or axis.stride > most_stride or not 1 < axis.kernel <= MOST_TAPS:
            return False
    window = Window.of(spec)
    # An input gradient pads its source by most of a window, and offsets have 32 bits.
    padded = spec.batch * window.rows.padded * window.cols.padded * spec.groups * window.channels
    if window.terms > MOST_TERMS or padded > MAX_ELEMENTS:
        return False
    if window.is_stem:
        return spec.groups == 1 and window.filters >= 8
    return window.channels in (8, 16) and window.filters <= 2 * window.channels


def _tile_rows(window: Window, width: int) -> int:
    """Fewer where the sums would outgrow the registers, or the patches shared memory."""
    return 2 if width >= 32 or (window.rows.stride > 1 and not window.is_stem) else 4


def _correlation_cut(spec: Conv, arithmetic: Arithmetic) -> Cut:
    window = Window.of(spec)
    width = min(tile_width(window.filters), 64)
    groups = math.gcd(spec.groups, 2) if window.channels == width == 8 else 1
    rows = _tile_rows(window, width)
    weights_bytes = 4 * arithmetic.planes * groups * round_up(window.terms, 32) * width
    warps = 16 if width == 8 else 12
    return Cut(rows, groups, width, warps, window.patch_bytes(rows, groups), weights_bytes)


def _gradient_cut(spec: Conv, target: Target) -> Cut | None:
    """Each slab of filters splits the patch again, so a layer of many is left to the GEMM."""
    window = Window.of(spec)
    sums = 4 * ceil_div(window.terms, 16)  # in a lane, for every 8 filters
    fitting = [n for n in (4, 2, 1) if n * sums <= MOST_GRADIENT_SUMS]
    width = next((8 * n for n in fitting if window.filters % (8 * n) == 0), 0)
    if window.filters > width * (2 if window.is_stem else 1):
        return None
    groups = math.gcd(spec.groups, fitting[0]) if width == 8 else 1
    rows = _tile_rows(window, 8)
    grads_bytes = rows * COLS * _pitch(groups * width) * target.itemsize(0)
    sums_bytes = 4 * 32 * sums * groups * width // 8
    warp_bytes = max(window.patch_bytes(rows, groups) + grads_bytes, sums_bytes)
    return Cut(rows, groups, width, 8, warp_bytes)


def choose_cut(spec: Conv, target: Target, arithmetic: Arithmetic) -> Cut | None:
    """None leaves the layer to other kernels. Short of 2^31 elements, sizes play no part."""
    if not _suits(spec, target, arithmetic):
        return None
    gradient = isinstance(spec, ConvWeightGradient)
    cut = _gradient_cut(spec, target) if gradient else _correlation_cut(spec, arithmetic)
    if cut is None:
        return None
    fitting = (target.shared_bytes - cut.weights_bytes) // cut.warp_bytes // 4 * 4
    return cut._replace(warps=min(cut.warps, fitting)) if fitting > 0 else None


def _macros(spec: Conv, arithmetic: Arithmetic, cut: Cut) -> dict[str, int]:
    window = Window.of(spec)
    return {
        "split": arithmetic.split,
        "groups": spec.groups,
        "channels": window.channels,
        "filters": window.filters,
        "row_taps": window.rows.kernel,
        "col_taps": window.cols.kernel,
        "row_stride": window.rows.stride,
        "col_stride": window.cols.stride,
        "pixel_pitch": window.pixel_pitch(cut.groups),
        "rows": cut.rows,
        "slab_groups": cut.groups,
        "width": cut.width,
        "warps": cut.warps,
        "warp_bytes": cut.warp_bytes,
    }


def _weight_strides(spec: Conv) -> tuple[int, ...]:
    """The first term's offset, and the strides of a row, a column, a channel, a filter, a group."""
    w = products.dense_strides(spec.weight_shape, spec.weights_channels_last)
    group = spec.filters // spec.groups * w.outer
    if isinstance(spec, ConvInputGradient):
        last = (spec.rows.kernel - 1) * w.row + (spec.cols.kernel - 1) * w.col
        return last, -w.row, -w.col, w.outer, w.channel, group
    return 0, w.row, w.col, w.channel, w.outer, group


def plan_patches(
    spec: ConvForward | ConvInputGradient | ConvWeightGradient,
    target: Target,
    arithmetic: Arithmetic,
    cut: Cut,
) -> Plan:
    rows, cols, _, filters = Window.of(spec)
    down, across = ceil_div(rows.out, cut.rows), ceil_div(cols.out, COLS)
    tiles = spec.batch * down * across
    slabs = spec.groups // cut.groups * ceil_div(filters, cut.width)
    blocks = min(ceil_div(tiles, 4), max(target.processors // slabs, 1))
    plan, macros, size = Plan(), _macros(spec, arithmetic, cut), math.prod(spec.weight_shape)
    reads: tuple[int, ...]
    if isinstance(spec, ConvWeightGradient):
        engine, activation = Engine.WARP, None
        waves = ceil_div(tiles * cut.rows * COLS, blocks * cut.warps * LONGEST_SPAN)
        blocks = min(blocks * waves, MAX_GRID_ROWS)
        macros["grad_pitch"] = _pitch(cut.groups * cut.width)
        code = program("patch_gradient.cu", None, **macros, **target.types(b=0))
        entry, reads, result = "gradient", (1, 0), plan.reserve(4 * blocks * size)
    else:
        # A narrower wgmma takes as long as mma.sync does, and ties four warps together.
        engine, activation = arithmetic.engine if cut.width >= 32 else Engine.WARP, spec.activation
        types = target.types(residual=3, c=4)
        code = program("patch_correlate.cu", activation, engine=engine, **macros, **types)
        entry, reads, result = "correlate", (0, 1, 2, 3), 4
    used = Arithmetic(engine, "float32" if arithmetic.split else "tf32")
    plan.name = f"patches {cut.rows * COLS}x{cut.width}, {used.name}"
    plan.launch(
        code,
        entry,
        grid=(slabs, blocks),
        block=32 * cut.warps,
        shared_bytes=cut.weights_bytes + cut.warps * cut.warp_bytes,
        reads=reads,
        writes=(result,),
        parameters=(
            (divisor(across), divisor(down), tiles),
            (rows.size, cols.size, rows.out, cols.out, rows.before, cols.before),
            _weight_strides(spec),
            activation,
        ),
    )
    if isinstance(spec, ConvWeightGradient):
        slots = result, NULL, 2 if spec.accumulate else NULL, 2
        add_splits(plan, target, code, size, blocks, slots)
    return plan
