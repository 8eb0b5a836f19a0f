/* AVX2 with FMA. */
#pragma once

#include <immintrin.h>

#define VEC_REGISTERS 16

#ifdef FC_DOUBLE
#define AVX(name) _mm256_##name##_pd
#define FMA_IN_PLACE "vfmadd231pd"
#define LANE_NUMBERS ((ivec){0, 1, 2, 3})
#else
#define AVX(name) _mm256_##name##_ps
#define FMA_IN_PLACE "vfmadd231ps"
#define LANE_NUMBERS ((ivec){0, 1, 2, 3, 4, 5, 6, 7})
#endif

/* Given a choice of encodings, GCC moves sums around a full register file, and spills some. */
#define VEC_ADD_PRODUCT(sum, a, b) __asm__(FMA_IN_PLACE " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))

FC_INLINE vec vec_fma(vec a, vec b, vec c) { return AVX(fmadd)(a, b, c); }
FC_INLINE vec vec_max(vec bound, vec x) { return AVX(max)(bound, x); }
FC_INLINE vec vec_min(vec bound, vec x) { return AVX(min)(bound, x); }

FC_INLINE vec vec_load_partial(const real *p, int n)
{
    return AVX(maskload)(p, (__m256i)(LANE_NUMBERS < (ireal)n));
}

#ifndef FC_DOUBLE
#define VEC_FINDS_ZEROS
FC_INLINE unsigned vec_nonzero(vec v) { return (unsigned)_mm256_movemask_ps((vec)(v != 0)); }
#endif

/* In pieces, because a masked store takes dozens of cycles on AMD's cores. */
FC_INLINE void vec_store_partial(real *p, vec v, int n)
{
    size_t bytes = (size_t)n * sizeof(real);
    char *to = (char *)p;
    __m128i part = _mm256_castsi256_si128((__m256i)v);
    if (bytes & 32)
        vec_store(p, v);
    if (bytes & 16) {
        _mm_storeu_si128((__m128i *)to, part);
        part = _mm256_extracti128_si256((__m256i)v, 1);
        to += 16;
    }
    if (bytes & 8) {
        memcpy(to, &part, 8);
        part = _mm_srli_si128(part, 8);
        to += 8;
    }
    if (bytes & 4)
        memcpy(to, &part, 4);
}

FC_INLINE vec vec_permute(vec v, ivec lanes)
{
#ifdef FC_DOUBLE
    lanes = lanes * 2 | (lanes * 2 + 1) << 32;
#endif
    return (vec)_mm256_permutevar8x32_ps((__m256)v, (__m256i)lanes);
}

FC_INLINE void vec_transpose(vec rows[VEC_LANES])
{
    enum { HALF = VEC_LANES / 2 };
    vec halves[VEC_LANES]; /* each 128-bit square transposed */
    FC_UNROLL
    for (int i = 0; i < VEC_LANES; i += HALF) {
#ifdef FC_DOUBLE
        halves[i] = AVX(unpacklo)(rows[i], rows[i + 1]);
        halves[i + 1] = AVX(unpackhi)(rows[i], rows[i + 1]);
#else
        vec a = AVX(unpacklo)(rows[i], rows[i + 1]), b = AVX(unpacklo)(rows[i + 2], rows[i + 3]);
        vec c = AVX(unpackhi)(rows[i], rows[i + 1]), d = AVX(unpackhi)(rows[i + 2], rows[i + 3]);
        halves[i] = _mm256_shuffle_ps(a, b, 0x44);
        halves[i + 1] = _mm256_shuffle_ps(a, b, 0xEE);
        halves[i + 2] = _mm256_shuffle_ps(c, d, 0x44);
        halves[i + 3] = _mm256_shuffle_ps(c, d, 0xEE);
#endif
    }
    FC_UNROLL
    for (int i = 0; i < HALF; i++) {
        __m256i top = (__m256i)halves[i], bottom = (__m256i)halves[i + HALF];
        rows[i] = (vec)_mm256_permute2x128_si256(top, bottom, 0x20);
        rows[i + HALF] = (vec)_mm256_permute2x128_si256(top, bottom, 0x31);
    }
}
