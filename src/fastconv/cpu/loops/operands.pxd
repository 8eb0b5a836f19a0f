"""Stacks of matrices with any strides, which count bytes."""

from libc.stdint cimport int64_t


cdef enum:
    MAX_RANK = 64


cdef struct Operand:
    char *data
    int64_t row, col
    int rank
    int64_t[MAX_RANK] sizes, strides  # of the batch axes


cdef inline Operand describe(batch, strides, int64_t item):
    """`strides` count elements, and cover the batch axes and then the matrix's two."""
    cdef Operand operand
    cdef int axis
    operand.data, operand.rank = NULL, len(batch)
    for axis in range(operand.rank):
        operand.sizes[axis], operand.strides[axis] = batch[axis], strides[axis] * item
    operand.row, operand.col = strides[operand.rank] * item, strides[operand.rank + 1] * item
    return operand


cdef inline char *matrix_at(const Operand *operand, int64_t index) noexcept nogil:
    cdef char *data = operand.data
    cdef int axis
    for axis in range(operand.rank - 1, -1, -1):
        data += index % operand.sizes[axis] * operand.strides[axis]
        index //= operand.sizes[axis]
    return data
