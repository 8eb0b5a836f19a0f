"""Batched matrix products. A task packs panels of b, one at a time, and reads a where it lies."""

from libc.stdint cimport int64_t

from fastconv.cpu.loops.micro cimport fc_gemm, fc_wishlist, running_sum
from fastconv.cpu.loops.operands cimport Operand, describe, matrix_at
from fastconv.cpu.loops.runtime cimport (
    FLUSH_SUBNORMALS, SERIAL, address, ceil_div, round_up, run,
)
from fastconv.cpu.loops.staging cimport (
    Tools, View, active_tools, clear_wishes, count_by, wish_for_view,
)

import math


cdef struct Blocks:  # fastconv.cpu.matmul.MatmulBlocks
    int64_t matrices, rows, columns, depth, panel
    bint serial


cdef struct Product:
    Tools tools
    Blocks blocks
    int64_t matrices, m, k, n, a_pitch
    Operand a, b, c


cdef void wish_for_block(
    const Product *p, fc_wishlist *wishlist, const Operand *operand, int64_t matrix, int64_t row,
    int64_t rows, int64_t column, int64_t columns,
) noexcept nogil:
    cdef char *corner = matrix_at(operand, matrix) + row * operand.row + column * operand.col
    wish_for_view(
        &p.tools, wishlist, View(corner, 0, 0, operand.row, operand.col), 1, 1, rows, columns
    )


cdef void multiply_block(
    const Product *p, int64_t matrix, int64_t row, int64_t column, char *scratch
) noexcept nogil:
    cdef int64_t item = p.tools.item, panel = p.blocks.panel, no_offset = 0, block, number, k, start
    cdef int64_t columns = min(p.blocks.columns, p.n - column)
    cdef const char *a = matrix_at(&p.a, matrix) + row * p.a.row
    cdef const char *b = matrix_at(&p.b, matrix) + column * p.b.col
    cdef char *c = matrix_at(&p.c, matrix) + row * p.c.row + column * item
    cdef int64_t *a_rows = <int64_t *>scratch
    cdef char *packed_b = scratch + round_up(16 * p.blocks.rows, 64)
    cdef char *packed_a = packed_b + p.blocks.depth * round_up(p.blocks.columns, panel) * item
    cdef fc_wishlist wishlist
    cdef fc_gemm gemm
    gemm.wishlist = &wishlist
    gemm.rows, gemm.segments, gemm.a_step = min(p.blocks.rows, p.m - row), 1, item
    gemm.a_rows, gemm.c_rows = a_rows, a_rows + gemm.rows
    gemm.a_segments, gemm.b_segments, gemm.b, gemm.ahead_bytes = &no_offset, NULL, packed_b, 0
    count_by(a_rows, gemm.rows, p.a_pitch or p.a.row)
    count_by(a_rows + gemm.rows, gemm.rows, p.c.row)
    cdef int64_t lanes = p.tools.gemm.lanes, vectors = ceil_div(columns, lanes), end, next_k
    cdef int64_t panels = ceil_div(columns, panel)
    cdef bint whole = gemm.rows == p.m and columns == p.n and p.blocks.depth >= p.k
    clear_wishes(&wishlist)
    if whole and matrix + 1 < p.matrices:
        wish_for_block(p, &wishlist, &p.c, matrix + 1, 0, p.m, 0, p.n)
        wish_for_block(p, &wishlist, &p.b, matrix + 1, 0, p.k, 0, p.n)
        wish_for_block(p, &wishlist, &p.a, matrix + 1, 0, p.m, 0, p.k)
    for block in range(ceil_div(p.k, p.blocks.depth)):
        k = block * p.blocks.depth
        gemm.depth, gemm.a = min(p.blocks.depth, p.k - k), a + k * p.a.col
        if p.a_pitch:
            p.tools.move.copy(
                packed_a, p.a_pitch, item, gemm.a, p.a.row, p.a.col, gemm.rows, gemm.depth
            )
            gemm.a = packed_a
        for number in range(panels):  # of even widths, since a narrow one is slow
            start = vectors * number // panels * lanes
            end = min(columns, vectors * (number + 1) // panels * lanes)
            gemm.columns, gemm.c = end - start, c + start * item
            gemm.b_step = round_up(gemm.columns, p.tools.gemm.lanes) * item
            p.tools.move.copy(
                packed_b, gemm.b_step, item, b + k * p.b.row + start * p.b.col, p.b.row, p.b.col,
                gemm.depth, gemm.columns,
            )
            if not whole:
                next_k = k if end < columns else k + gemm.depth
                clear_wishes(&wishlist)
                wish_for_block(
                    p, &wishlist, &p.b, matrix, next_k, min(p.blocks.depth, p.k - next_k),
                    column + end % columns, min(panel, columns - end % columns),
                )
                wish_for_block(
                    p, &wishlist, &p.c, matrix, row, gemm.rows, column + end % columns,
                    min(panel, columns - end % columns),
                )
            gemm.epilogue = running_sum(gemm.c, block == 0)
            p.tools.gemm.multiply(&gemm)


cdef void multiply(void *context, int64_t index, void *scratch) noexcept nogil:
    cdef const Product *p = <const Product *>context
    cdef int64_t across = ceil_div(p.n, p.blocks.columns), down = ceil_div(p.m, p.blocks.rows)
    cdef int64_t matrix, first = index // (across * down) * p.blocks.matrices
    for matrix in range(first, min(first + p.blocks.matrices, p.matrices)):
        multiply_block(
            p, matrix, index // across % down * p.blocks.rows, index % across * p.blocks.columns,
            <char *>scratch,
        )


cdef class Multiplier:
    cdef Product product
    cdef int64_t tasks, scratch_bytes
    name = "gemm"

    def __init__(self, spec, blocks):
        cdef Product *p = &self.product
        cdef int64_t item = spec.dtype.itemsize
        p.tools, p.blocks = active_tools(item), blocks._asdict()
        p.m, p.k, p.n, p.matrices = spec.m, spec.k, spec.n, math.prod(spec.batch)
        p.a = describe(spec.batch, spec.a_strides, item)
        p.b = describe(spec.batch, spec.b_strides, item)
        p.c = describe(spec.batch, spec.c_strides, item)
        p.a_pitch = round_up(p.blocks.depth * item, 64) | 64 if p.a.col != item else 0
        self.tasks = (
            ceil_div(p.matrices, p.blocks.matrices) * ceil_div(p.m, p.blocks.rows)
            * ceil_div(p.n, p.blocks.columns)
        )
        self.scratch_bytes = (
            round_up(16 * p.blocks.rows, 64) + p.blocks.rows * p.a_pitch
            + p.blocks.depth * round_up(p.blocks.columns, p.blocks.panel) * item
        )

    def launch(self, a, b, c):
        cdef Product product = self.product
        product.a.data, product.b.data, product.c.data = address(a), address(b), address(c)
        cdef int flags = FLUSH_SUBNORMALS | (SERIAL if product.blocks.serial else 0)
        run(multiply, &product, self.tasks, self.scratch_bytes, flags)
