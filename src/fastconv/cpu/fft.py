"""Plans a batched FFT as native passes over each item of the batch."""

import math
from collections.abc import Iterator

import numpy as np

from fastconv.arrays.parts import complex_type
from fastconv.cpu.fft_passes import (
    ALL_LINES_BYTES,
    Pass,
    Signals,
    transforming,
    widened,
    with_buffers,
)
from fastconv.cpu.fft_tables import ROOTS_AT_ONCE, point_cost, roots, tables
from fastconv.cpu.loops.fft import Passes, lanes
from fastconv.runtime.backend import Kernel
from fastconv.specs.counting import ceil_div, prime_factors, round_up, smooth_lengths
from fastconv.specs.fft import LONGEST_LINE, Fft

_FLOAT64 = np.dtype(np.float64)

# From here on, folding into a matrix may pay for signals too few to fill a strip.
_SHORTEST_FOLDED = 192
_PASS_COST = 5  # cycles to load and store each point of a strip
_COPY_COST = 2  # cycles to gather or scatter one point of one signal
_ROWS_SURCHARGE = 2  # for a strip that is transposed as it is loaded and stored


def _fold(length: int) -> tuple[int, int]:
    """The squarest matrix of this many points."""
    divisors = {1}
    for prime in prime_factors(length):
        divisors |= {divisor * prime for divisor in divisors}
    height = max(divisor for divisor in divisors if divisor * divisor <= length)
    return height, length // height


def four_step_turns(
    height: int, width: int, length: int, sign: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """The twiddle of a point and a signal, as one for the signal's lane times one for its strip."""
    points, strip = sign * np.arange(height), lanes(dtype)
    by_lane = roots(np.outer(points, np.arange(strip)), length, dtype)
    by_strip = roots(np.outer(np.arange(0, width, strip), points), length, dtype)
    return np.stack([by_lane.real, by_lane.imag], axis=1), by_strip


def _line_length(reads: Signals, writes: Signals) -> int:
    """An even real signal is transformed as half as many complex points, which are then sorted."""
    halved = "half" in (reads.form, writes.form) and reads.length % 2 == 0
    return reads.length // 2 if halved else reads.length


class _Planner:
    """The passes for `blocks` blocks of each item, in one precision."""

    def __init__(self, dtype: np.dtype, batch: int, blocks: int) -> None:
        self._dtype, self._lanes = dtype, lanes(dtype)
        self._batch, self._blocks = batch, blocks

    def _pass(self, kind: str, inverse: bool, reads: Signals, writes: Signals) -> Pass:
        table = tables(_line_length(reads, writes), self._dtype)
        return transforming(kind, inverse, table, self._blocks, reads, writes)

    def _pointwise(self, kind: str, across: int, reads: Signals, writes: Signals) -> Pass:
        table = tables(1, self._dtype)
        widths, slots = (reads.width, writes.width), (table.slots, table.slots)
        return Pass(kind, False, table, self._blocks, across, reads, writes, widths, slots)

    def _line_cost(self, length: int, signals: int) -> float:
        """For `signals` side by side. Lines that outgrow the cache cost more and more."""
        crowding = max(length / LONGEST_LINE, 1) ** 2
        cost = length * (point_cost(length) + _PASS_COST) * crowding
        return cost * round_up(signals, self._lanes) / self._lanes

    def _folded_cost(self, length: int) -> float:
        height, width = _fold(length)
        turning = 2 * length / self._lanes
        return self._line_cost(height, width) + self._line_cost(width, height) + turning

    def _chirp_length(self, length: int) -> int:
        return min(smooth_lengths(2 * length - 1, (2, 3, 5))[:8], key=self._folded_cost)

    def _chirp_cost(self, length: int) -> float:
        if prime_factors(length)[-1] <= 5:
            return math.inf
        padded = self._chirp_length(length)
        return 2 * self._folded_cost(padded) + 3 * _PASS_COST * padded / self._lanes

    def _strips(self, length: int, inner: int) -> tuple[str, int]:
        """Whether "rows" or "columns" fill the lanes better, and how many strips those make."""
        blocks = self._batch * self._blocks
        rows, columns = inner * ceil_div(blocks, self._lanes), blocks * ceil_div(inner, self._lanes)
        fits = 2 * length * inner * self._lanes * self._dtype.itemsize <= ALL_LINES_BYTES
        if inner == 1 or (fits and rows * _ROWS_SURCHARGE < columns):
            return "rows", rows
        return "columns", columns

    def fits_a_line(self, reads: Signals, writes: Signals) -> bool:
        """Whether one pass over whole signals is quicker than folding each into a matrix."""
        length = _line_length(reads, writes)
        if length < _SHORTEST_FOLDED or reads.length > LONGEST_LINE:
            return length < _SHORTEST_FOLDED
        signals = self._batch * self._blocks * reads.inner
        lanes = self._strips(length, reads.inner)[1] * self._lanes
        if 2 * signals > lanes:
            return True
        # A long transform gathers and scatters what its own passes cannot read and write.
        odd_real = length == reads.length and "half" in (reads.form, writes.form)
        copies = 2 if reads.inner > 1 else odd_real * (1 + (reads.form == "half"))
        copying = copies * _COPY_COST * length
        long_cost = min(self._folded_cost(length), self._chirp_cost(length)) + copying
        return self._line_cost(length, lanes) <= signals * long_cost

    def _folded(self, length: int, inverse: bool, form: str = "complex") -> list[Pass]:
        """The four-step method: a signal as a matrix, transformed down, transposed, and again.

        A "half" spectrum, of `length` + 1 bins, is tangled as it is read.
        """
        (height, width), sign = _fold(length), -1 if inverse else 1
        columns, transposed = Signals("complex", height, width), Signals("complex", width, height)
        reads = columns._replace(form="real") if form == "real" else columns
        down = self._pass("columns to rows", inverse, reads, columns)
        # The twiddles meet the bins where the transform leaves them.
        places = np.argsort(down.tables.order)
        by_lane, by_strip = four_step_turns(height, width, length, sign, self._dtype)
        down = down._replace(turns=(by_lane[places], by_strip.take(places, axis=1)))
        if form == "half":
            steps = np.append(np.arange(0, length, width), np.arange(width))
            turns = roots(-steps, 2 * length, self._dtype)
            turns[:height] *= 1j
            down = down._replace(tangling_turns=turns, widths=(2 * length + 2, 2 * length))
        return [down, self._pass("columns", inverse, transposed, transposed)]

    def _copy(self, kind: str, signals: Signals, row: int, factors: np.ndarray | None) -> Pass:
        """Between the signals and complex rows of `row` points."""
        rows = Signals("complex", row, signals.inner)
        if kind == "gather":
            step = self._pointwise(kind, row, signals, rows)
        else:
            step = self._pointwise(kind, signals.points, rows, signals)
        return step._replace(turns=(factors, None), in_place=signals == Signals(length=row))

    def _chirp_tables(self, length: int, inverse: bool) -> tuple[np.ndarray, np.ndarray]:
        """Bluestein's algorithm: times a chirp, a transform is a convolution with its conjugate."""
        padded, pairs = self._chirp_length(length), complex_type(self._dtype)
        taps, response = np.zeros(padded, np.complex128), np.empty(padded, np.complex128)
        chirp, rounded = np.empty(length, pairs), np.empty(padded, pairs)
        sign = 1 if inverse else -1
        # Both loops take a run at a time, since Ctrl-C is not seen within one of NumPy's calls.
        for first in range(0, length, ROOTS_AT_ONCE):
            points = np.arange(first, min(first + ROOTS_AT_ONCE, length))
            run = roots(sign * (points**2 % (2 * length)), 2 * length, _FLOAT64)
            taps[points] = taps[-points] = run
            chirp[points] = run.conj()
        spec = Fft(
            batch=1,
            lengths=(padded,),
            inner=1,
            real=False,
            inverse=False,
            scale=1 / padded,
            dtype=_FLOAT64,
        )
        plan(spec).launch(taps, response)
        for first in range(0, padded, ROOTS_AT_ONCE):
            rounded[first : first + ROOTS_AT_ONCE] = response[first : first + ROOTS_AT_ONCE]
        return chirp, rounded

    def _folds(self, length: int) -> bool:
        return self._folded_cost(length) <= self._chirp_cost(length)

    def _long(self, source: Signals, target: Signals, inverse: bool) -> list[Pass]:
        length = source.length
        rows = _Planner(self._dtype, self._batch, self._blocks * source.inner)
        if not self._folds(length):
            chirp, response = self._chirp_tables(length, inverse)
            row = len(response)
            return [
                self._copy("gather", source, row, chirp),
                *rows._folded(row, False),
                rows._copy("gather", Signals(length=row), row, response),
                *rows._folded(row, True),
                self._copy("scatter", target, row, chirp),
            ]
        if source.inner == 1 and source.form != "half":
            passes = self._folded(length, inverse, source.form)
        else:
            passes = [self._copy("gather", source, length, None), *rows._folded(length, inverse)]
        if target != Signals(length=length):
            passes.append(self._copy("scatter", target, length, None))
        return passes

    def _untangling(self, half: int, inverse: bool) -> Pass:
        sign, count = -1 if inverse else 1, half // 2 + 1
        by_lane = roots(sign * np.arange(self._lanes), 2 * half, self._dtype) * (-1j * sign)
        by_strip = roots(sign * np.arange(0, count, self._lanes), 2 * half, self._dtype)
        points, bins = Signals(length=half), Signals(length=half + 1)
        return self._pointwise("untangle", count, points, points)._replace(
            inverse=inverse,
            turns=(np.stack([by_lane.real, by_lane.imag]), by_strip),
            widths=(bins.width, points.width if inverse else bins.width),
            in_place=not inverse,
        )

    def passes(self, reads: Signals, writes: Signals, inverse: bool) -> list[Pass]:
        length = _line_length(reads, writes)
        if self.fits_a_line(reads, writes):
            return [self._pass(self._strips(length, reads.inner)[0], inverse, reads, writes)]
        if length == reads.length or reads.inner > 1:
            return self._long(reads, writes, inverse)
        if inverse and self._folds(length):
            return self._folded(length, inverse, "half")
        points = Signals(length=length)
        passes, untangling = self._long(points, points, inverse), self._untangling(length, inverse)
        return [untangling, *passes] if inverse else [*widened(passes, writes.width), untangling]


def _axes(spec: Fft) -> Iterator[tuple[_Planner, Signals, Signals]]:
    """In the order that they are transformed, each with what it reads and writes."""
    shape, last = spec.spectrum_shape[1:], len(spec.lengths) - 1
    for axis in range(last + 1) if spec.real and spec.inverse else range(last, -1, -1):
        forms = "complex", "complex"
        if axis == last and spec.real:
            forms = ("half", "real") if spec.inverse else ("real", "half")
        elif axis == last and spec.real_input:
            forms = "real", "complex"
        reads, writes = (
            Signals(f, spec.lengths[axis], math.prod(shape[axis + 1 :])) for f in forms
        )
        yield _Planner(spec.dtype, spec.batch, math.prod(shape[:axis])), reads, writes


def supports(spec: Fft) -> bool:
    """Signals too long for a line are better transposed than gathered."""
    return spec.inner == 1 or all(planner.fits_a_line(*sides) for planner, *sides in _axes(spec))


def plan(spec: Fft) -> Kernel:
    """Choose the kernel for a transform."""
    passes = with_buffers(
        [
            step
            for planner, reads, writes in _axes(spec)
            for step in planner.passes(reads, writes, spec.inverse)
        ]
    )
    name = "four-step" if any(step.kind == "columns to rows" for step in passes) else "mixed radix"
    if any(step.kind == "gather" and step.turns[0] is not None for step in passes):
        name += ", Bluestein"
    return Passes(spec, passes, name + ", Rader" * any(step.tables.raders for step in passes))
