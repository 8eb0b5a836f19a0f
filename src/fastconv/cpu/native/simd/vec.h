/* One SIMD register of `real`, for micro-kernels that are written once.
 *
 * The build picks the instruction set and, with FC_DOUBLE, the type. Arithmetic and comparison
 * operators work on `vec` and `ivec`, and never fuse. Each instruction set's header adds:
 *
 *   VEC_REGISTERS                  how many registers there are
 *   vec_fma(a, b, c)               a * b + c, fused where the machine can
 *   vec_max(bound, x), vec_min     these keep a NaN in x
 *   vec_load_partial(p, n)         the first n lanes, 0 <= n <= VEC_LANES; the rest are zero
 *   vec_store_partial(p, v, n)     neither touches memory past those lanes
 *   vec_permute(v, lanes)          lane i is v[lanes[i]]
 *   vec_transpose(rows)            VEC_LANES vectors, in place
 *
 * One that defines VEC_FINDS_ZEROS also has:
 *
 *   vec_nonzero(v)                 a bit for each lane that is not zero, as a NaN is not
 */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(FC_AVX512)
#define VEC_BYTES 64
#elif defined(FC_AVX2)
#define VEC_BYTES 32
#else
#define VEC_BYTES 16
#endif

#ifdef FC_DOUBLE
typedef double real;
typedef int64_t ireal;
#define VEC_LANES (VEC_BYTES / 8)
#else
typedef float real;
typedef int32_t ireal;
#define VEC_LANES (VEC_BYTES / 4)
#endif

typedef real vec __attribute__((vector_size(VEC_BYTES)));
typedef ireal ivec __attribute__((vector_size(VEC_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VEC_BYTES), aligned(sizeof(real))));

#define FC_INLINE static inline __attribute__((always_inline))

/* Arrays of vectors stay in registers only if their loops are fully unrolled. */
#ifdef __clang__
#define FC_UNROLL _Pragma("clang loop unroll(full)")
#else
#define FC_UNROLL _Pragma("GCC unroll 32")
#endif

FC_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
FC_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

FC_INLINE vec vec_zero(void) { return (vec){0}; }
FC_INLINE vec vec_splat(real x) { return x - vec_zero(); } /* exact, even for -0 */
FC_INLINE vec vec_load(const real *p) { return *(const unaligned_vec *)p; }
FC_INLINE void vec_store(real *p, vec v) { *(unaligned_vec *)p = v; }

/* Lanes of `a` where a comparison's `mask` holds, and otherwise of `b`. */
FC_INLINE vec vec_select(ivec mask, vec a, vec b)
{
    return (vec)((mask & (ivec)a) | (~mask & (ivec)b));
}

#if defined(FC_AVX512)
#include "avx512.h"
#elif defined(FC_AVX2)
#include "avx2.h"
#elif defined(FC_NEON)
#include "neon.h"
#else
#include "generic.h"
#endif

/* vec_fma for the sums of an unrolled loop. */
#ifndef VEC_ADD_PRODUCT
#define VEC_ADD_PRODUCT(sum, a, b) ((sum) = vec_fma(a, b, sum))
#endif

/* For a row's last vector, where `n` counts the elements left and may be more than a vector. */
FC_INLINE vec vec_load_upto(const real *p, int64_t n)
{
    return n >= VEC_LANES ? vec_load(p) : vec_load_partial(p, (int)n);
}

FC_INLINE void vec_store_upto(real *p, vec v, int64_t n)
{
    if (n >= VEC_LANES)
        vec_store(p, v);
    else
        vec_store_partial(p, v, (int)n);
}

FC_INLINE real vec_sum(vec v)
{
    real lanes[VEC_LANES];
    vec_store(lanes, v);
    FC_UNROLL
    for (int half = VEC_LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    return lanes[0];
}
