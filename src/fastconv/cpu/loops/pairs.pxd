"""Rounding a product's operands into pairs of bf16 terms, as native/bf16/bf16.h describes."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from fastconv.cpu.loops.micro cimport fc_gemm, fc_patch
from fastconv.cpu.loops.runtime cimport ceil_div, round_up


cdef extern from "bf16/bf16.h" nogil:
    enum:
        FC_PAIR_BYTES
        FC_SPARE_ROWS

    ctypedef struct fc_pairing:
        int64_t lines, terms, pairs
        const char *source "from"
        int64_t from_term, from_line
        const int64_t *term_offsets
        char *to
        int64_t to_pair, to_line

    ctypedef struct fc_bf16_table:
        int pairs_at_once
        void (*pack)(const fc_pairing *) noexcept nogil
        void (*multiply)(const fc_gemm *, int64_t) noexcept nogil


cdef enum:
    CROWDED_PITCH = 256  # pixels that are a multiple of this apart share a few of the cache's sets


cdef struct Lines:  # float32 rows of a, or columns of b
    const char *data
    int64_t count, stride, terms, term_stride
    const int64_t *term_offsets  # in the place of `term_stride`, unless NULL


cdef inline const fc_bf16_table *table_of(unit) except? NULL:
    """Of a `fastconv.cpu.tiling.Bf16Unit`, or NULL for None."""
    return <const fc_bf16_table *><size_t>(unit.table if unit else 0)


cdef inline int64_t depth_for(const fc_bf16_table *bf16, int64_t terms) noexcept nogil:
    """The depth of a product of so many terms: in pairs, or in floats if there is no table."""
    if not bf16:
        return terms
    cdef int64_t pairs = ceil_div(terms, 2)
    return round_up(pairs, ceil_div(pairs, bf16.pairs_at_once))


cdef inline int64_t rounded_pitch(const fc_bf16_table *bf16, int64_t channels) noexcept nogil:
    """From one rounded pixel to the next."""
    cdef int64_t nbytes = depth_for(bf16, channels) * FC_PAIR_BYTES
    return nbytes if nbytes % CROWDED_PITCH else nbytes + 64


cdef inline void round_lines(
    const fc_bf16_table *bf16, Lines lines, char *to, int64_t to_pair, int64_t to_line
) noexcept nogil:
    cdef fc_pairing pairing = fc_pairing(
        lines.count, lines.terms, depth_for(bf16, lines.terms), lines.data, lines.term_stride,
        lines.stride, lines.term_offsets, to, to_pair, to_line,
    )
    bf16.pack(&pairing)


cdef inline void round_patch(
    const fc_bf16_table *bf16, const fc_patch *patch, int64_t rows, int64_t cols,
    int64_t channels, char *to,
) noexcept nogil:
    """Into pixels at their `rounded_pitch`, with zeros for those that the patch lacks."""
    cdef int64_t pixel = rounded_pitch(bf16, channels), y, done = 0, start
    cdef Lines lines = Lines(
        NULL, patch.right - patch.left, patch.col, channels, sizeof(float), NULL
    )
    for y in range(patch.top, patch.bottom):
        start = y * cols + patch.left
        if start > done:
            memset(to + done * pixel, 0, (start - done) * pixel)
        lines.data = patch.data + y * patch.row + patch.left * patch.col
        round_lines(bf16, lines, to + start * pixel, FC_PAIR_BYTES, pixel)
        done = start + lines.count
    memset(to + done * pixel, 0, (rows * cols - done) * pixel)
