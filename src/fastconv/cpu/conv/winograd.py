"""Plans for Winograd's minimal filtering: the forms that fit, their blocks and their cost."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fastconv.cpu.conv.blocking import REDUCTION_TASKS, Blocks, with_parts, with_shares
from fastconv.cpu.conv.problem import Line, Problem
from fastconv.cpu.loops.runtime import SCRATCH_OF_ALL_THREADS
from fastconv.cpu.tiling import ASSUMED_CORES, Core, even_block
from fastconv.specs.counting import ceil_div, round_up

_SPECTRA_BYTES = 4 << 20  # of one box's transformed input
_MOST_SWEEPS = 8  # along one axis
_FEW_TILES = 80  # as many as are kept in one box, when the filters are the larger side
_TOO_FEW_TILES = 64  # to repay each core for fetching all of the transformed filters
_LEAST_TILES = 18  # that repay fetching filters from outside the cache

# Measured costs, in units of one vector multiplication.
_SUM_OVERHEAD = 5  # to start and store a sum
_STREAMING_CYCLES = 16  # to fetch one vector from memory
_MERGE_CYCLES = 4  # to copy one pixel's few channels beside those of the other sweeps
_FILTER_CYCLES = 6  # to transform and move one vector of filters at one point


class Form(NamedTuple):
    """F(side x side, taps x taps). More than seven points would break float32's error bound."""

    side: int
    taps: int

    @property
    def points(self) -> int:
        return self.side + self.taps - 1

    @property
    def transform_cycles(self) -> int:
        """For one vector of one tile, in either direction."""
        return self.points**3


FORMS = (Form(4, 2), Form(4, 3), Form(5, 3), Form(4, 4))


class Plan(NamedTuple):
    cycles: float
    problem: Problem
    blocks: Blocks


def _fits(line: Line, whole: Line) -> bool:
    """Tiles need taps in every sweep, and one spacing between the samples of them all."""
    first = line.sweeps[0]
    return (
        len(line.sweeps) <= _MOST_SWEEPS
        and all(s.taps and (s.taps == 1 or s.spacing == first.spacing) for s in line.sweeps)
        and (first.spacing == 1 or whole.sweeps[0].advance == line.phases == 1)
    )


def _merged(p: Problem, core: Core, number: int) -> Blocks:
    """Blocks that merge the sweeps wherever their channels would leave vectors half empty."""
    blocks = Blocks(form=number)
    if p.phases == 1:
        few = 2 * p.inputs <= core.lanes and p.inputs * p.sweep_pairs <= 256
        return blocks._replace(merge_inputs=few and p.sweep_pairs > 1)
    aligned = all(len({s.origin for s in line.sweeps}) == 1 for line in (p.rows, p.cols))
    few = 2 * p.outputs <= core.lanes and p.outputs * p.phases <= 64
    return blocks._replace(merge_outputs=few and aligned)


def _input_block(p: Problem, blocks: Blocks, core: Core, most: int) -> int:
    return (
        p.inputs if blocks.merge_inputs else min(p.inputs, even_block(p.inputs, most, core.lanes))
    )


def _products(p: Problem, form: Form, blocks: Blocks) -> int:
    """For one tile, one input and one output."""
    if blocks.merge_inputs or blocks.merge_outputs:
        return form.points**2 * (p.sweep_pairs if blocks.merge_inputs else 1)
    return math.prod(
        sum(form.points - (sweep.taps < form.taps) for sweep in line.sweeps)
        for line in (p.rows, p.cols)
    )


def _merging_cycles(p: Problem, form: Form, blocks: Blocks) -> int:
    """For one tile, which shares some columns with its neighbour."""
    return _MERGE_CYCLES * p.sweep_pairs * form.points * form.side if blocks.merge_inputs else 0


def _correlation_blocks(p: Problem, core: Core, blocks: Blocks, channels: int) -> Blocks:
    form = FORMS[blocks.form]
    area, tiles = form.points**2, p.tiles(form.side)
    width = p.outputs * (p.phases if blocks.merge_outputs else 1)
    most_tiles = max(1, _SPECTRA_BYTES // (area * channels * p.itemsize))
    # Transformed filters are several times larger. With few tiles to share them, each task
    # transforms them as it goes instead, and they never leave its first-level cache.
    caches = area * p.inputs * p.outputs * p.sweep_pairs / core.cache
    few = min(2 * most_tiles, 2 * _FEW_TILES, max(_TOO_FEW_TILES, 16 * caches))
    if not core.blas and caches > 1 and tiles <= few:
        panel = even_block(width, 2 * core.lanes, core.lanes)
        boxes = core.cores // (p.groups * p.phases * ceil_div(width, panel))  # to use every core
        share = max(_LEAST_TILES, ceil_div(tiles, max(boxes, 1)))
        inputs = _input_block(p, blocks, core, 64)
        fitting = (core.cache // area - inputs * panel) // (inputs + panel)
        box = min(most_tiles, share, _FEW_TILES, max(fitting, _FEW_TILES // 2))
        tasks = ceil_div(tiles, box) * p.groups * p.phases * ceil_div(width, panel)
        one_panel = tasks <= core.cores
        blocks = blocks._replace(cols=even_block(tiles, box), inputs=inputs, one_panel=one_panel)
    else:
        panel = core.panel_for(width)
        # Spectra should fit the cache, yet each filter that streams in should serve 24 tiles.
        fitting = min(48, max(24, core.cache // 2 // (area * (channels + panel))))
        least = _LEAST_TILES if caches > 1 else 6
        box = min(most_tiles, fitting, max(least, tiles // (2 * core.cores)))
        multiple = min(box, 6 if panel == core.panel else 8)
        box = min(tiles, even_block(tiles, box, multiple))
        panels = p.groups * p.phases * ceil_div(width, panel)
        if core.cores > ASSUMED_CORES:  # so that no core gets a task more than most
            turns = ceil_div(ceil_div(tiles, box) * panels, core.cores)
            box = min(box, round_up(ceil_div(tiles * panels, turns * core.cores), multiple))
        # Rounding grows with both the points and the length of a sum.
        inputs = _input_block(p, blocks, core, 256 if form.points < 7 else 128)
        blocks = blocks._replace(cols=box, inputs=inputs, pack_first=True)
        # The spectra of a stride's phases outgrow the cache, and one panel need not keep them.
        phased = p.sweep_pairs > p.phases and not blocks.merge_inputs
        if phased and panel < width <= 128 and p.groups * tiles >= 4 * core.cores * box:
            panel, blocks = round_up(width, core.lanes), blocks._replace(one_panel=True)
    panel = round_up(width, core.lanes) if blocks.merge_outputs else panel
    return blocks._replace(outputs=panel, panel=panel)


def _correlation(p: Problem, core: Core, number: int) -> Plan:
    form, blocks = FORMS[number], _merged(p, core, number)
    sweeps = p.sweep_pairs // p.phases
    if blocks.merge_inputs:
        channels = round_up(p.inputs * sweeps, core.lanes)
    else:
        channels = round_up(p.inputs, core.lanes) * sweeps
    own = _correlation_blocks(p, core, blocks, channels)
    if core.cores != ASSUMED_CORES:
        blocks = _correlation_blocks(p, core._replace(cores=ASSUMED_CORES), blocks, channels)
    else:
        blocks = own
    vectors = ceil_div(p.outputs * (p.phases if blocks.merge_outputs else 1), core.lanes)
    products = _products(p, form, blocks) * p.inputs * vectors
    if blocks.pack_first:  # a small box cannot hide the streaming of the filters
        products *= max(1, ceil_div(_STREAMING_CYCLES, blocks.cols) * (p.weights > core.cache))
    transforms = channels // core.lanes + p.phases * ceil_div(p.outputs, core.lanes)
    per_tile = products * (1 + _SUM_OVERHEAD / blocks.depth(p)) + transforms * form.transform_cycles
    per_tile += _merging_cycles(p, form, blocks)
    filters = form.points**2 * p.inputs * vectors * (1 if blocks.merge_outputs else p.sweep_pairs)
    filters *= 1 if blocks.pack_first else ceil_div(p.tiles(form.side), blocks.cols)
    return Plan(p.groups * (p.tiles(form.side) * per_tile + _FILTER_CYCLES * filters), p, own)


def _within_scratch(p: Problem, blocks: Blocks, core: Core) -> Blocks:
    """The pool would leave some cores idle, if their shares together outgrew its scratch."""
    form, threads = FORMS[blocks.form], min(core.cores, REDUCTION_TASKS)
    while blocks.inputs >= 2 * core.lanes and not blocks.merge_inputs:
        sums = (form.points**2 + form.taps**2) * blocks.inputs * blocks.outputs
        spectra = form.points**2 * blocks.cols * (blocks.inputs + blocks.outputs)
        if (sums + spectra) * p.itemsize * threads <= SCRATCH_OF_ALL_THREADS:
            break
        blocks = blocks._replace(inputs=even_block(p.inputs, blocks.inputs // 2, core.lanes))
    return blocks


def _weight_gradient(p: Problem, core: Core, number: int) -> Plan:
    form, blocks = FORMS[number], _merged(p, core, number)
    tiles = p.tiles(form.side)
    # Every share transforms its own pixels, so it takes as many channels as it can. The sums are
    # prefetched, and may be twice as large as the cache.
    room = 2 * core.cache // form.points**2
    inputs = _input_block(p, blocks, core, 128 if room >= 128 * 64 else 64)
    panel = even_block(p.outputs, 128 if room >= 128 * 128 else 64, core.lanes)
    box = tiles if tiles <= _FEW_TILES else even_block(tiles, 48)
    blocks = blocks._replace(cols=box, inputs=inputs, outputs=panel, panel=panel)
    blocks = with_parts(p, blocks, ceil_div(tiles, box), 3)
    shares, depth, vectors = blocks.shares(p), blocks.depth(p), panel // core.lanes
    products = p.groups * _products(p, form, blocks) * p.inputs * ceil_div(p.outputs, core.lanes)
    transforms = shares * (ceil_div(depth, core.lanes) + vectors)
    per_tile = products * (1 + _SUM_OVERHEAD / box) + transforms * form.transform_cycles
    per_tile += shares * _merging_cycles(p, form, blocks)
    filters = form.points**2 * blocks.parts * shares * depth * vectors
    blocks = _within_scratch(p, with_shares(p, blocks, core, 2 * core.lanes), core)
    return Plan(
        tiles * per_tile + _FILTER_CYCLES * filters, p, blocks._replace(panel=blocks.outputs)
    )


def _narrow_groups(p: Problem, core: Core, number: int, weight_gradient: bool) -> Plan:
    """Groups share each vector, and a permutation takes the place of each broadcast."""
    form = FORMS[number]
    tiles, channels = p.tiles(form.side), p.groups * p.inputs
    # A panel is a few cache lines of a pixel, or as many planes as a prefetcher follows.
    panel = even_block(channels, 64 if p.channels_last else 32, core.lanes)
    across = p.cols.tiles(form.side)  # whole rows of tiles make the longest runs
    box = min(tiles, even_block(tiles, 16, across if across <= 16 else 1))
    blocks = Blocks(cols=box, groups=panel // p.inputs, inputs=p.inputs, outputs=p.outputs)
    blocks = blocks._replace(panel=panel, pack_first=True, form=number)
    if weight_gradient:
        blocks = with_parts(p, blocks, ceil_div(tiles, box), ceil_div(96, box))
        blocks = with_shares(p, blocks, core, core.lanes)
    products = form.points**2 * p.inputs
    per_vector = tiles * (1.4 * products + 2 * form.transform_cycles) + _FILTER_CYCLES * products
    return Plan(ceil_div(channels, core.lanes) * per_vector, p, blocks)


def plans(problem: Problem, core: Core, weight_gradient: bool) -> Iterator[Plan]:
    """A plan for each form that can run the problem."""
    for number, form in enumerate(FORMS):
        if problem.taps > (_MOST_SWEEPS * form.taps) ** 2:
            continue
        p = problem.split(unit_advance=True, most_taps=form.taps)
        one_kind = p.phases in (1, p.sweep_pairs)
        if one_kind and _fits(p.rows, problem.rows) and _fits(p.cols, problem.cols):
            narrow = p.inputs == p.outputs and p.inputs in (2, 4, 8, 16) and p.inputs <= core.lanes
            if narrow and p.groups > 1 and p.sweep_pairs == 1:
                yield _narrow_groups(p, core, number, weight_gradient)
            else:
                yield (_weight_gradient if weight_gradient else _correlation)(p, core, number)
