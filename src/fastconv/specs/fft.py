"""Batched discrete Fourier transforms."""

from dataclasses import dataclass

import numpy as np

MAX_FFT_RANK = 3
# A strip of longer signals leaves a CPU's cache, so they are folded into a matrix.
LONGEST_LINE = 16384


@dataclass(frozen=True, slots=True, kw_only=True)
class Fft:
    """(x, y): y = scale * the unnormalised transform of x over the axes of `lengths`.

    The exponent's sign is positive if `inverse`. Both operands are (batch, *lengths, inner) and
    complex, unless `real` is set. Then the forward transform's x, or the inverse's y, is real, and
    the other operand holds only the first `lengths[-1] // 2 + 1` bins of the last of those axes.

    A real inverse takes any x, Hermitian or not: it transforms the other axes first, and then
    ignores the imaginary parts of bin 0 and, for an even length, of the last bin. x is never
    changed, and subnormals are not flushed.

    `Backend.supports` may decline an `inner` above 1, and the caller then transposes. It may also
    decline `real_input`, and the caller then makes x complex.
    """

    batch: int
    lengths: tuple[int, ...]  # 1 to MAX_FFT_RANK of them, each any number from 1 up
    inner: int
    real: bool
    inverse: bool
    scale: float
    dtype: np.dtype  # of one component: float32 or float64
    real_input: bool = False  # whether x is real, though the transform is complex

    @property
    def signal_shape(self) -> tuple[int, ...]:
        return self.batch, *self.lengths, self.inner

    @property
    def spectrum_shape(self) -> tuple[int, ...]:
        bins = self.lengths[-1] // 2 + 1 if self.real else self.lengths[-1]
        return self.batch, *self.lengths[:-1], bins, self.inner
