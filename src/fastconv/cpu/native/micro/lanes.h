/* What the memory-bound kernels share. A lane count `n` is best a constant for whole vectors. */
#pragma once

#include "../simd/vec.h"

/* A vector's lanes in double precision, for sums that must not drift. */
typedef double wide __attribute__((vector_size(VEC_LANES * sizeof(double)), aligned(8)));

FC_INLINE int is_whole(int n) { return __builtin_constant_p(n) && n == VEC_LANES; }

FC_INLINE vec load_lanes(const void *array, int64_t at, int n)
{
    const real *p = (const real *)array + at;
    return is_whole(n) ? vec_load(p) : vec_load_partial(p, n);
}

FC_INLINE void store_lanes(void *array, int64_t at, vec v, int n)
{
    if (is_whole(n))
        vec_store((real *)array + at, v);
    else
        vec_store_partial((real *)array + at, v, n);
}

/* If `streams`, the store may bypass the caches, which spares reading the line first. A kernel that
 * does so ends with finish_streaming. */
FC_INLINE void stream_lanes(void *array, int64_t at, vec v, int n, int streams)
{
#if defined(FC_AVX2) || defined(FC_AVX512)
    if (is_whole(n) && streams && (uintptr_t)((real *)array + at) % VEC_BYTES == 0) {
        AVX(stream)((real *)array + at, v);
        return;
    }
#endif
    store_lanes(array, at, v, n);
}

FC_INLINE void finish_streaming(int streams)
{
#if defined(FC_AVX2) || defined(FC_AVX512)
    if (streams)
        _mm_sfence();
#endif
}

/* The first n lanes of v, and then those of `rest`. */
FC_INLINE vec first_lanes(vec v, int n, vec rest)
{
    ivec numbers;
    FC_UNROLL
    for (int i = 0; i < VEC_LANES; i++)
        numbers[i] = i;
    return is_whole(n) ? v : vec_select((ivec)(numbers < (ireal)n), v, rest);
}

FC_INLINE void add_widened(double *totals, vec v)
{
    *(wide *)totals += __builtin_convertvector(v, wide);
}

/* Runs the statement over `length` elements: `at` is a vector's first, and `n` its lane count. */
#define FOR_EACH_VECTOR(length, ...)                      \
    do {                                                  \
        const int64_t end_ = (length);                    \
        int64_t at = 0;                                   \
        for (; at + VEC_LANES <= end_; at += VEC_LANES) { \
            const int n = VEC_LANES;                      \
            __VA_ARGS__;                                  \
        }                                                 \
        if (at < end_) {                                  \
            const int n = (int)(end_ - at);               \
            __VA_ARGS__;                                  \
        }                                                 \
    } while (0)
