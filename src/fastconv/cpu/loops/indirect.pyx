"""Dense convolution as a matrix product whose rows are found through tables of offsets.

Vectors run along output channels. Nothing is unfolded: a row is a pixel, read where it lies.
For bf16 products, a box's pixels are first rounded into the scratch, each to a whole number of
pairs, so that no pair reaches outside a window.
"""

from libc.stdint cimport int64_t

from fastconv.cpu.loops.layer cimport (
    Box, Correlator, ConvJob, Sweep, Window, box_at, box_region, close_window, epilogue_at,
    filter_view, note_skipped_zeros, open_window, pack_block, phase_view, source_region,
    tap_block, target_region, visited, prefetch_target,
)
from fastconv.cpu.loops.micro cimport fc_gemm, fc_patch, fc_prefetch_queue
from fastconv.cpu.loops.offsets cimport bf16_of, list_pixels, list_taps, prefetch_source, route
from fastconv.cpu.loops.pairs cimport (
    CROWDED_PITCH, FC_SPARE_ROWS, Lines, depth_for, round_lines, round_patch, rounded_pitch,
    table_of,
)
from fastconv.cpu.loops.runtime cimport ceil_div
from fastconv.cpu.loops.staging cimport (
    Region, View, clear_queue, packed_pixels, read_patch, read_region, prefetch_view,
)


cdef struct GemmStep:  # one block of inputs under one pair of sweeps, for all of a task's outputs
    const Sweep *down
    const Sweep *across
    int64_t group, input, inputs, output, outputs
    int64_t offset, nbytes  # of its weights, within a packed panel
    int64_t row_pitch  # between neighbouring pixels' inputs
    bint first, last


cdef void round_region(
    const ConvJob *job, View rounded, Region region, char *scratch
) noexcept nogil:
    cdef int64_t n, images = region.images
    cdef fc_patch patch
    region.images = 1
    for n in range(images):
        patch = read_patch(&job.tools, &job.source, region, scratch + job.scratch.source)
        round_patch(
            bf16_of(job), &patch, region.rows.count, region.cols.count, region.channels,
            rounded.data + n * rounded.n,
        )
        region.image += 1


cdef View round_windows(
    const ConvJob *job, Region region, const Sweep *across, int64_t cols, char *scratch
) noexcept nogil:
    """The taps of each output's row side by side, as if they were one pixel's channels."""
    cdef int64_t item = job.tools.item, terms = across.taps * region.channels, n, y
    cdef View pixels = read_region(
        &job.tools, &job.source, region, scratch + job.scratch.source, region.channels * item
    )
    cdef Lines windows = Lines(NULL, cols, across.advance * pixels.x, terms, item, NULL)
    region.cols.count = cols
    cdef View rounded = packed_pixels(
        scratch + job.scratch.spectra, region, depth_for(bf16_of(job), terms) * item, item
    )
    for n in range(region.images):
        for y in range(region.rows.count):
            windows.data = pixels.data + n * pixels.n + y * pixels.y
            round_lines(
                bf16_of(job), windows, rounded.data + n * rounded.n + y * rounded.y, item, rounded.x
            )
    return rounded


cdef void round_block(
    const ConvJob *job, char *to, const Sweep *down, const Sweep *across, int64_t group,
    int64_t input, int64_t inputs, int64_t output, char *scratch,
) noexcept nogil:
    """As `pack_block`, into pairs."""
    cdef int64_t item = job.tools.item, row = job.blocks.panel * item, y, x
    cdef View w = filter_view(&job.filters, down, across, group, input, output)
    cdef int64_t merged = across.taps if job.blocks.merge_inputs else 1
    if merged > 1 or w.x != item and w.c != item:  # in OIHW only the taps are dense
        w = tap_block(scratch + job.scratch.source, across.taps, inputs, row, item)
        pack_block(job, w.data, down, across, group, input, inputs, output)
    cdef Lines columns = Lines(
        NULL, min(job.blocks.panel, job.outputs - output), w.c, merged * inputs, w.x, NULL
    )
    for y in range(down.taps):
        for x in range(across.taps // merged):
            columns.data = w.data + y * w.n + x * w.y
            round_lines(bf16_of(job), columns, to, row, item)
            to += depth_for(bf16_of(job), columns.terms) * row


cdef inline int64_t row_bytes(const ConvJob *job, int64_t taps, int64_t inputs) noexcept nogil:
    """Of the packed weights of a row of taps, for a panel and a block of inputs."""
    if job.blocks.merge_inputs:
        taps, inputs = 1, taps * inputs
    return taps * depth_for(bf16_of(job), inputs) * job.blocks.panel * job.tools.item


cdef void round_panel(void *context, int64_t index, void *scratch) noexcept nogil:
    """Lay a panel's blocks end to end, in the order that a task uses them."""
    cdef const ConvJob *job = <const ConvJob *>context
    cdef int64_t panels = ceil_div(job.outputs, job.blocks.panel), step, input, inputs
    cdef int64_t blocks = ceil_div(job.inputs, job.blocks.inputs), pair
    cdef char *to = job.packed + index * job.packed_panel
    cdef const Sweep *down
    cdef const Sweep *across
    for step in range(job.row_sweep_count * job.col_sweep_count * blocks):
        pair, input = step // blocks, step % blocks * job.blocks.inputs
        down = job.row_sweeps + pair // job.col_sweep_count
        across = job.col_sweeps + pair % job.col_sweep_count
        inputs = min(job.blocks.inputs, job.inputs - input)
        round_block(
            job, to, down, across, index // panels, input, inputs,
            index % panels * job.blocks.panel, <char *>scratch,
        )
        to += down.taps * row_bytes(job, across.taps, inputs)


cdef int64_t set_gemm_input(
    const ConvJob *job, fc_gemm *gemm, Region source, Region target, const Sweep *down,
    const Sweep *across, char *scratch, bint is_rounded,
) noexcept nogil:
    """Returns the step's `row_pitch`."""
    cdef int64_t *a_rows = <int64_t *>(scratch + job.scratch.a_rows)
    cdef int64_t *segments = <int64_t *>(scratch + job.scratch.segments)
    cdef int64_t depth = depth_for(bf16_of(job), source.channels), pixel = depth * job.tools.item
    cdef View pixels = View(scratch, 0, 0, 0, 0)
    cdef Sweep merged
    if job.blocks.merge_inputs:
        pixels = round_windows(job, source, across, target.cols.count, scratch)
        merged, depth, pixel = across[0], pixels.x // job.tools.item, pixels.x
        merged.taps = merged.advance = 1
        across = &merged
    elif down.taps and across.taps and bf16_of(job):
        pixels = packed_pixels(
            scratch + job.scratch.spectra, source, rounded_pitch(bf16_of(job), source.channels),
            job.tools.item,
        )
        if not is_rounded:
            round_region(job, pixels, source, scratch)
    elif down.taps and across.taps:
        pixels = read_region(&job.tools, &job.source, source, scratch + job.scratch.source, pixel)
    # Where a row's taps touch in memory, they make one long segment, which few channels need.
    cdef bint joined = across.spacing * pixels.x == pixel
    list_pixels(a_rows, target, pixels.n, down.advance * pixels.y, across.advance * pixels.x)
    gemm.a, gemm.a_rows, gemm.a_segments, gemm.a_step = pixels.data, a_rows, segments, pixels.c
    gemm.segments = list_taps(segments, pixels, down, across, 1 if joined else across.taps)
    gemm.depth = depth * (across.taps if joined else 1)
    return min(across.advance, source.cols.count) * pixels.x


cdef int64_t set_gemm_weights(
    const ConvJob *job, fc_gemm *gemm, const GemmStep *step, int64_t start, char *scratch
) noexcept nogil:
    """For the task's outputs from `start` on. Returns the distance between their panels."""
    cdef int64_t panel = job.blocks.panel, number, input = step.input
    cdef int64_t output = step.output + start, end = output + gemm.columns
    cdef bint more_outputs = start + gemm.columns < step.outputs
    if job.packed:
        number = step.group * ceil_div(job.outputs, panel) + output // panel
        gemm.b, gemm.ahead_bytes = job.packed + number * job.packed_panel + step.offset, step.nbytes
        gemm.ahead = gemm.b + ceil_div(gemm.columns, panel) * job.packed_panel
        if not more_outputs and step.offset + step.nbytes < job.packed_panel:
            gemm.ahead = gemm.b - start // panel * job.packed_panel + step.nbytes
        return job.packed_panel
    gemm.b = scratch + job.scratch.weights
    if bf16_of(job):
        round_block(
            job, <char *>gemm.b, step.down, step.across, step.group, input, step.inputs, output,
            scratch,
        )
    else:
        for number in range(ceil_div(gemm.columns, panel)):
            pack_block(
                job, <char *>gemm.b + number * step.nbytes, step.down, step.across, step.group,
                input, step.inputs, output + number * panel,
            )
    if not more_outputs:
        input = (input + step.inputs) % job.inputs
        end = step.output if input else end
    clear_queue(gemm.queue)
    prefetch_view(
        &job.tools, gemm.queue,
        filter_view(&job.filters, step.down, step.across, step.group, input, end),
        step.down.taps, step.across.taps, min(job.blocks.inputs, job.inputs - input),
        min(max(gemm.columns, panel), job.outputs - end),
    )
    return step.nbytes


cdef void multiply_panels(
    const ConvJob *job, fc_gemm *gemm, const GemmStep *step, const Window *window, char *results,
    char *scratch,
) noexcept nogil:
    cdef bint sparse = job.blocks.sparse and job.tools.sparse.pays(gemm)
    cdef int64_t start = 0, left, panel_bytes
    while start < step.outputs:
        left = step.outputs - start
        sparse &= left >= job.tools.sparse.columns
        gemm.columns = job.tools.sparse.columns if sparse else min(job.blocks.panel, left)
        panel_bytes = set_gemm_weights(job, gemm, step, start, scratch)
        gemm.c = results + start * job.tools.item
        gemm.epilogue = epilogue_at(
            job, window, gemm.c, window.region.channel + start, step.first, step.last
        )
        if bf16_of(job):
            bf16_of(job).multiply(gemm, step.row_pitch)
        elif not sparse:
            job.tools.gemm.multiply(gemm)
        elif job.tools.sparse.multiply(gemm, panel_bytes, scratch + job.scratch.products):
            note_skipped_zeros(job)
        else:
            sparse = False
            continue
        start += gemm.columns


cdef void prefetch_task(const ConvJob *job, fc_prefetch_queue *queue, int64_t index) noexcept nogil:
    cdef int64_t blocks = ceil_div(job.outputs, job.blocks.outputs)
    cdef int64_t box = index // (blocks * job.groups), group = index // blocks % job.groups
    cdef int64_t output = index % blocks * job.blocks.outputs
    if output == 0:
        prefetch_source(
            job, queue, box, job.row_sweeps, job.col_sweeps, group * job.inputs,
            job.blocks.inputs,
        )
    if box < job.boxes and job.target.channels_last:
        prefetch_target(job, queue, box_region(
            job, box_at(job, box), group * job.outputs + output,
            min(job.blocks.outputs, job.outputs - output),
        ))


cdef void prefetch_after_step(
    const ConvJob *job, fc_prefetch_queue *queue, const GemmStep *step, const Window *window,
    int64_t index, bint first_pair,
) noexcept nogil:
    """Queue what task `index`, or the one after it, touches next."""
    cdef int64_t box = index // (ceil_div(job.outputs, job.blocks.outputs) * job.groups)
    cdef int64_t end = step.input + step.inputs
    clear_queue(queue)
    if step.last and not job.target.channels_last:
        prefetch_target(job, queue, window.region)
    if end < job.inputs:
        prefetch_source(
            job, queue, box, step.down, step.across, step.group * job.inputs + end,
            min(step.inputs, job.inputs - end),
        )
    elif first_pair:
        prefetch_task(job, queue, index + 1)


cdef void correlate_box(
    const ConvJob *job, Box box, int64_t group, int64_t output, int64_t outputs, int64_t index,
    char *scratch, bint is_rounded,
) noexcept nogil:
    cdef int64_t item = job.tools.item, panel = job.blocks.panel
    cdef int64_t channel = group * job.outputs + output
    cdef int64_t input_blocks = ceil_div(job.inputs, job.blocks.inputs)
    cdef Box part
    cdef Window window = open_window(
        job, box_region(job, box, channel, outputs), scratch + job.scratch.target
    )
    cdef int64_t *c_rows = <int64_t *>(scratch + job.scratch.c_rows)
    cdef fc_prefetch_queue queue
    cdef fc_gemm gemm
    gemm.queue = job.chain_queue if job.chain_queue else &queue
    gemm.b_segments, gemm.b_step, gemm.c_rows, gemm.ahead_bytes = NULL, panel * item, c_rows, 0
    cdef int64_t pair, block, input, inputs, block_bytes, row_pitch, packed_offset = 0
    cdef int64_t pairs = job.row_sweep_count * job.col_sweep_count
    cdef GemmStep step
    cdef const Sweep *down
    cdef const Sweep *across
    cdef Region target
    cdef View results
    cdef bint first, last

    for pair in range(pairs):
        down = job.row_sweeps + pair // job.col_sweep_count
        across = job.col_sweeps + pair % job.col_sweep_count
        first, last = down.first and across.first, down.last and across.last
        if not (down.taps and across.taps or first or last):
            continue
        part = visited(box, down, across)
        target = target_region(job, part, down, across, channel, outputs)
        results = phase_view(window.view, down, across)
        results.data += (part.row - box.row) * results.y + (part.col - box.col) * results.x
        gemm.rows = list_pixels(c_rows, target, results.n, results.y, results.x)
        for block in range(input_blocks):
            input = block * job.blocks.inputs
            inputs = min(job.blocks.inputs, job.inputs - input)
            block_bytes = down.taps * row_bytes(job, across.taps, inputs)
            packed_offset += block_bytes
            if gemm.rows == 0 or block_bytes == 0 and 0 < block < input_blocks - 1:
                continue
            row_pitch = set_gemm_input(
                job, &gemm,
                source_region(part, target, down, across, group * job.inputs + input, inputs),
                target, down, across, scratch, is_rounded,
            )
            step = GemmStep(
                down, across, group, input, inputs, output, outputs, packed_offset - block_bytes,
                block_bytes, row_pitch, first and block == 0, last and block + 1 == input_blocks,
            )
            if not job.chain_queue:
                prefetch_after_step(job, &queue, &step, &window, index, pair == 0)
            multiply_panels(job, &gemm, &step, &window, results.data, scratch)
    close_window(job, &window)


cdef void correlate(void *context, int64_t index, void *scratch) noexcept nogil:
    cdef const ConvJob *job = <const ConvJob *>context
    cdef int64_t blocks = ceil_div(job.outputs, job.blocks.outputs)
    cdef int64_t output = index % blocks * job.blocks.outputs
    # A thread's next task is usually the same box's next outputs, so a source that is rounded in
    # one piece is kept.
    cdef int64_t *last_source = <int64_t *>scratch
    cdef bint whole = job.row_sweep_count == job.col_sweep_count == 1
    cdef bint is_rounded = (
        whole and job.blocks.inputs == job.inputs and last_source[0] == index // blocks + 1
    )
    last_source[0] = index // blocks + 1
    correlate_box(
        job, box_at(job, index // (blocks * job.groups)), index // blocks % job.groups, output,
        min(job.blocks.outputs, job.outputs - output), index, <char *>scratch, is_rounded,
    )


cdef void run_box(
    const ConvJob *job, Box box, int64_t channel, int64_t channels, char *scratch
) noexcept nogil:
    correlate_box(job, box, 0, channel, channels, 0, scratch, False)


cdef class IndirectCorrelator(Correlator):
    def __init__(self, problem, blocks):
        super().__init__(route(problem, blocks), problem, blocks)
        cdef ConvJob *job = &self.job
        cdef int64_t item = job.tools.item, taps = problem.taps_per_sweep
        job.kernels = table_of(blocks.bf16)
        cdef int64_t depth = depth_for(bf16_of(job), blocks.inputs)
        self.task, self.run_box = correlate, run_box
        self.tasks = job.boxes * job.groups * ceil_div(job.outputs, job.blocks.outputs)
        job.scratch.a_rows = self.reserve(blocks.pixels * 8)
        job.scratch.c_rows = self.reserve(blocks.pixels * 8)
        job.scratch.segments = self.reserve(taps * 8)
        columns = job.tools.sparse.columns if blocks.sparse else blocks.panel
        job.scratch.weights = self.reserve(taps * depth * columns * item)
        if blocks.sparse:
            job.scratch.products = self.reserve(blocks.pixels * columns * item)
        staged = max(blocks.source_pixels(problem), taps * blocks.panel if blocks.bf16 else 0)
        job.scratch.source = self.reserve(staged * blocks.inputs * item)
        if not job.target.channels_last:
            job.scratch.target = self.reserve(blocks.target_pixels(problem) * blocks.outputs * item)
        if blocks.bf16:  # `spectra` holds the rounded source
            side = problem.cols.sweeps[0].taps if blocks.merge_inputs else 1
            if blocks.merge_inputs:
                pixels = blocks.images * problem.rows.samples(blocks.rows) * blocks.cols
                spacing, pitch = 1, depth_for(bf16_of(job), side * blocks.inputs) * item
            else:  # a shorter last block of inputs may be the one whose pixels are padded
                pixels = blocks.source_pixels(problem)
                spacing = problem.cols.samples(min(2, blocks.cols))
                pitch = depth * item + (64 if depth * item >= CROWDED_PITCH else 0)
            job.scratch.spectra = self.reserve((pixels + FC_SPARE_ROWS * spacing) * pitch)
            whole, rest = divmod(job.inputs, blocks.inputs)
            job.packed_panel = problem.taps // side * (
                whole * row_bytes(job, side, blocks.inputs) + (rest and row_bytes(job, 1, rest))
            )
            self.pack_task = round_panel
            self.pack_key += f", {blocks.bf16.name}, {side}"
        self.plan_packing()
