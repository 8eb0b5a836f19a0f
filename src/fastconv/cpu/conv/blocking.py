"""How each algorithm cuts a problem into tasks that fit one core's cache."""

import math
from typing import NamedTuple

from fastconv.cpu.conv.problem import Problem
from fastconv.cpu.tiling import Bf16Unit, Core, even_block
from fastconv.specs.counting import ceil_div, round_up

# A weight gradient's cut fixes the order of its sums, so it assumes a machine instead of asking.
REDUCTION_TASKS = 16
_PARTIAL_SUMS_BYTES = 16 << 20
_LONGEST_SUM = 256  # terms added in one register, before the sum would start to drift


class Blocks(NamedTuple):
    """A task works on a box of `images` x `rows` x `cols` outputs of each phase, and on blocks of
    `groups` and `outputs`. It takes `inputs` and a `panel` of outputs at a time.

    For Winograd, `cols` counts a box's tiles.
    """

    images: int = 1
    rows: int = 1
    cols: int = 1
    groups: int = 1
    inputs: int = 1
    outputs: int = 1
    panel: int = 1
    parts: int = 1  # of the pixels, that a weight gradient sums apart
    pack_first: bool = False  # all weights are packed once, not by each task
    sparse: bool = False  # a task looks for zeros in its source, and may skip them
    form: int = 0  # Winograd's
    one_panel: bool = False  # to a core, so that Winograd need not keep a box's transformed source
    merge_inputs: bool = False  # Winograd takes all sweeps side by side, as one block of inputs
    merge_outputs: bool = False  # or all phases as one panel
    blas: int = 0  # as in `Core`
    bf16: Bf16Unit | None = None  # likewise

    def depth(self, p: Problem) -> int:
        return self.inputs * (p.sweep_pairs if self.merge_inputs else 1)

    @property
    def pixels(self) -> int:
        return self.images * self.rows * self.cols

    def source_pixels(self, p: Problem) -> int:
        return self.images * p.rows.samples(self.rows) * p.cols.samples(self.cols)

    def target_pixels(self, p: Problem) -> int:
        return self.pixels * p.phases

    def boxes(self, p: Problem) -> int:
        down, across = ceil_div(p.rows.grid, self.rows), ceil_div(p.cols.grid, self.cols)
        return ceil_div(p.batch, self.images) * down * across

    def tasks(self, p: Problem) -> int:
        return self.boxes(p) * ceil_div(p.groups, self.groups) * ceil_div(p.outputs, self.outputs)

    def shares(self, p: Problem) -> int:
        """The blocks of weights, as a weight gradient cuts them."""
        sweeps = 1 if self.merge_inputs else p.sweep_pairs
        channels = ceil_div(p.inputs, self.inputs) * ceil_div(p.outputs, self.outputs)
        return sweeps * channels * ceil_div(p.groups, self.groups)


def _with_box(p: Problem, blocks: Blocks, pixels: int, room: int, one_image: bool) -> Blocks:
    """Add a box of at most `pixels`, shrunk until its source and target fit `room` elements."""
    height, width = p.rows.grid, p.cols.grid
    source_channels = blocks.groups * blocks.inputs * p.source_channels // (p.groups * p.inputs)
    source_channels = min(source_channels, blocks.groups * max(blocks.inputs, blocks.outputs))
    while True:
        # A wide image is cut into columns too, or the rows that boxes share would outweigh them.
        least_rows = max(1, min(height, 2 * (p.rows.samples(1) - 1), math.isqrt(pixels)))
        cols = even_block(width, pixels // least_rows)
        rows = even_block(height, pixels // cols)
        whole = rows == height and cols == width and not one_image
        images = even_block(p.batch, pixels // (rows * cols)) if whole else 1
        blocks = blocks._replace(images=images, rows=rows, cols=cols)
        target = blocks.target_pixels(p) * blocks.groups * blocks.outputs
        if pixels == 1 or blocks.source_pixels(p) * source_channels + target <= room:
            return blocks
        pixels = min(pixels, blocks.pixels) * 3 // 4 or 1


def count_parts(p: Problem, shares: int, most: int) -> int:
    """Into how many a weight gradient cuts the pixels: a power of two, which threads share well."""
    wanted = ceil_div(REDUCTION_TASKS, shares)
    most = min(most, 2 * wanted - 1, _PARTIAL_SUMS_BYTES // p.itemsize // p.weights)
    return 1 << max(1, most).bit_length() - 1


def with_parts(p: Problem, blocks: Blocks, boxes: int, least_boxes: int) -> Blocks:
    return blocks._replace(parts=count_parts(p, blocks.shares(p), boxes // least_boxes))


def with_shares(p: Problem, blocks: Blocks, core: Core, multiple: int) -> Blocks:
    """Where the pixels make too few parts for the cores, halve the blocks of weights.

    That leaves each weight's sum as it was. Outputs stay in whole `multiple`s.
    """
    while blocks.shares(p) * blocks.parts < min(core.cores, REDUCTION_TASKS):
        fewest_inputs = max(2 * core.lanes, blocks.outputs // 2)
        if blocks.groups > 1 and blocks.panel >= 4 * core.lanes:
            panel = even_block(p.groups * p.inputs, blocks.panel // 2, core.lanes)
            blocks = blocks._replace(groups=panel // p.inputs, panel=panel)
        elif blocks.inputs >= fewest_inputs and not blocks.merge_inputs:
            blocks = blocks._replace(inputs=even_block(p.inputs, blocks.inputs // 2, core.lanes))
        elif blocks.outputs >= 2 * multiple:
            blocks = blocks._replace(outputs=even_block(p.outputs, blocks.outputs // 2, multiple))
        else:
            break
    return blocks


def _input_block(p: Problem, core: Core, terms: int) -> int:
    """Input channels that make about `terms` terms, in whole vectors if there are that many."""
    most = max(4, terms // p.taps_per_sweep)  # a pixel's few channels are one short run
    return min(p.inputs, even_block(p.inputs, most, core.lanes if most >= core.lanes else 1))


def _outputs_for_window(p: Problem, core: Core, most: int, multiple: int) -> int:
    """A huge stride makes even one output's phases a large window, so it gets few channels."""
    room = core.cache // p.phases
    return even_block(p.outputs, min(most, room), multiple)


def _narrowed(p: Problem, blocks: Blocks, tasks: int, multiple: int) -> Blocks:
    while blocks.tasks(p) < tasks and blocks.outputs > multiple:
        blocks = blocks._replace(outputs=even_block(p.outputs, blocks.outputs // 2, multiple))
    return blocks


def may_skip_zeros(p: Problem, core: Core) -> bool:
    """Finding the other terms has to be repaid by enough of them, and by wide results."""
    full_panels = core.panel_for(p.outputs) == core.panel
    wide = full_panels and 0 < core.sparse_panel <= min(p.outputs, core.cache // p.phases)
    return wide and min(p.inputs, p.grid_pixels) >= 32


def merges_taps(p: Problem) -> bool:
    """Whether a row's bf16 taps are rounded side by side, since few channels would waste pairs."""
    sweep = p.cols.sweeps[0]
    adjacent = p.sweep_pairs == 1 and sweep.spacing == sweep.step == 1 and p.groups == 1
    return adjacent and not p.source_pitch and sweep.taps > 1 and p.inputs <= 4


def indirect(p: Problem, core: Core) -> Blocks:
    panel, sparse = core.panel_for(p.outputs), may_skip_zeros(p, core)
    unit = core.sparse_panel if sparse else panel
    # A faster unit needs longer sums to repay storing them.
    inputs = _input_block(p, core, 1280 * core.bf16.rate if core.bf16 else 1024 if sparse else 640)
    if sparse and p.taps > 1 and 64 < inputs < p.inputs and core.lanes == 8:
        inputs = 64  # a tap's terms are then one block of the sparse product, and not two
    outputs = _outputs_for_window(p, core, 256, unit)
    # Where weights outweigh the image, one tall box uses each panel once, straight from packing.
    heavy = p.weights > core.cache and p.grid_pixels <= 512
    per_pixel = max(1, p.taps) * p.inputs * outputs
    pixels = 512 if heavy else max(192, min(1024, (1 << 21) // per_pixel))
    room = core.cache * (2 if heavy else 1) // 2
    blocks = _with_box(p, Blocks(inputs=inputs, outputs=outputs, panel=panel), pixels, room, False)
    blocks = _narrowed(p, blocks, 8 * core.cores, unit)
    tasks, fewest_pixels = (2 if heavy else 8) * core.cores, 128 if sparse else 96
    while blocks.tasks(p) < tasks and blocks.pixels > fewest_pixels:
        blocks = _with_box(p, blocks, blocks.pixels // 2, room, False)
    blocks = _narrowed(p, blocks, 2 * core.cores, panel)  # idle cores cost more than zeros do
    while blocks.tasks(p) < core.cores and not core.blas:
        # Each core streams its own weights, so they are cut before the pixels if they are more.
        if blocks.panel > 2 * core.lanes and blocks.outputs == blocks.panel > blocks.pixels // 2:
            panel = even_block(p.outputs, blocks.panel // 2, core.lanes)
            blocks = blocks._replace(outputs=panel, panel=panel)
        elif blocks.pixels >= 48:
            blocks = _with_box(p, blocks, ceil_div(blocks.pixels, 2), room, False)
        else:
            break
    blocks = blocks._replace(merge_inputs=bool(core.bf16) and merges_taps(p))
    return blocks._replace(pack_first=blocks.boxes(p) > 2, sparse=sparse and blocks.outputs >= unit)


def indirect_gradient(p: Problem, core: Core) -> Blocks:
    panel = core.panel_for(p.outputs)
    # Looking for zeros takes a transpose too, which only a larger share repays.
    sparse = p.taps == 1 and may_skip_zeros(p, core) and min(2 * p.inputs, p.outputs) >= 256
    inputs = _input_block(
        p, core, 600 if p.taps_per_sweep > 1 else 256 if sparse or core.bf16 else 128
    )
    unit = core.sparse_panel if sparse else panel
    outputs = even_block(p.outputs, core.cache // 4 // (inputs * p.taps_per_sweep), unit)
    blocks = Blocks(inputs=inputs, outputs=panel, panel=panel, sparse=sparse)
    longest = _LONGEST_SUM * (min(core.bf16.rate, 2) if core.bf16 else 1)
    blocks = _with_box(p, blocks, longest, core.cache // 2, False)
    blocks = blocks._replace(outputs=min(outputs, even_block(p.outputs, 256, unit)))
    blocks = with_parts(p, blocks, blocks.boxes(p), ceil_div(768, blocks.pixels))
    if p.rows.grid == p.batch == 1:  # one long row can be cut into equal parts
        cols = ceil_div(p.cols.grid, round_up(blocks.boxes(p), blocks.parts))
        blocks = blocks._replace(cols=cols)
    return with_shares(p, blocks, core, unit)


def _depthwise_room(p: Problem, core: Core) -> int:
    """Rows that stream through in place, once, need only their window to stay in the cache."""
    return 2 * core.cache if p.channels_last and p.phases == 1 else core.cache // 2


def _depthwise_planes(p: Problem, core: Core, tasks: int) -> int:
    """How many to transpose together. Small ones need company, or a task would be all overhead."""
    fitting = core.cache // 8 // max(p.rows.source * p.cols.source, p.rows.target * p.cols.target)
    most = min(128, fitting, p.batch * p.outputs // tasks)
    return 1 << max(16, most).bit_length() - 1


def depthwise(p: Problem, core: Core) -> Blocks:
    # Channels-last rows stream through in place; planes are transposed a few at a time.
    # Only whole pixels are prefetched, so those are taken if their window fits the cache.
    widest = min(2048, max(512, core.cache // (p.rows.samples(1) * p.cols.source)))
    most = widest if p.channels_last else _depthwise_planes(p, core, 4 * core.cores)
    panel = _outputs_for_window(p, core, most, core.lanes)
    blocks = Blocks(outputs=panel, panel=panel, pack_first=True)
    blocks = _with_box(p, blocks, 4096, _depthwise_room(p, core), True)
    while blocks.tasks(p) < 4 * core.cores and blocks.rows > 1:
        blocks = blocks._replace(rows=even_block(p.rows.grid, blocks.rows // 2))
    return blocks


def stacked_depthwise(p: Problem, core: Core) -> Blocks:
    """A box's source should stay in the cache for as many planes as a window is deep."""
    plane, depth = p.one_plane(), max(1, *(sweep.taps for sweep in p.planes.sweeps))
    blocks = depthwise(plane, core._replace(cores=0))
    return _with_box(plane, blocks, 4096, 3 * core.cache // (depth + 1), True)


def depthwise_gradient(p: Problem, core: Core) -> Blocks:
    most = 256 if p.channels_last else _depthwise_planes(p, core, REDUCTION_TASKS)
    panel = even_block(p.outputs, most, core.lanes)
    blocks = Blocks(outputs=panel, panel=panel)
    blocks = _with_box(p, blocks, 8 * _LONGEST_SUM, _depthwise_room(p, core), True)
    return with_parts(p, blocks, blocks.boxes(p), 1)


def _planar_channels(p: Problem, core: Core) -> Blocks:
    inputs = _input_block(p, core, 288)
    outputs = _outputs_for_window(p, core, 64, 1)
    groups = 1
    if inputs == p.inputs and outputs == p.outputs:  # neighbouring groups are transposed together
        small_image = core.cache // 16 // (p.rows.grid * p.cols.grid * max(inputs, outputs))
        wanted = core.lanes // min(inputs, outputs) if p.channels_last else 1
        groups = max(
            1, min(p.groups, max(wanted, min(small_image, 32)), 256 // max(inputs, outputs))
        )
    return Blocks(groups=groups, inputs=inputs, outputs=outputs)


def planar(p: Problem, core: Core) -> Blocks:
    blocks = _with_box(p, _planar_channels(p, core), 4096, core.cache // 4, True)
    while blocks.tasks(p) < 4 * core.cores and blocks.pixels > 512:
        blocks = _with_box(p, blocks, blocks.pixels // 2, core.cache // 4, True)
    return blocks


def planar_gradient(p: Problem, core: Core) -> Blocks:
    pixels = _LONGEST_SUM * core.lanes
    blocks = _with_box(p, _planar_channels(p, core), pixels, core.cache // 4, True)
    return with_parts(p, blocks, blocks.boxes(p), 1)
