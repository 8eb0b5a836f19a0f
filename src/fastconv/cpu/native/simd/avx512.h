/* AVX-512 F, DQ, BW and VL. */
#pragma once

#include <immintrin.h>

#define VEC_REGISTERS 32

#ifdef FC_DOUBLE
#define AVX(name) _mm512_##name##_pd
#define ZIP_LOW ((ivec){0, 8, 1, 9, 2, 10, 3, 11})
#else
#define AVX(name) _mm512_##name##_ps
#define ZIP_LOW ((ivec){0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23})
#endif

FC_INLINE vec vec_fma(vec a, vec b, vec c) { return AVX(fmadd)(a, b, c); }
FC_INLINE vec vec_max(vec bound, vec x) { return AVX(max)(bound, x); }
FC_INLINE vec vec_min(vec bound, vec x) { return AVX(min)(bound, x); }
FC_INLINE vec vec_load_partial(const real *p, int n) { return AVX(maskz_loadu)((1u << n) - 1, p); }
FC_INLINE void vec_store_partial(real *p, vec v, int n) { AVX(mask_storeu)(p, (1u << n) - 1, v); }
FC_INLINE vec vec_permute(vec v, ivec lanes) { return AVX(permutexvar)((__m512i)lanes, v); }

#ifndef FC_DOUBLE
#define VEC_FINDS_ZEROS
FC_INLINE unsigned vec_nonzero(vec v)
{
    __mmask16 bits = _mm512_cmp_ps_mask(v, vec_zero(), _CMP_NEQ_UQ);
    __asm__("" : "+k"(bits)); /* or GCC 12 may spill these 16 bits and read 32 back */
    return bits;
}
#endif

/* A perfect shuffle rotates an element's index by one bit, so log2(lanes) of them transpose. */
FC_INLINE void vec_transpose(vec rows[VEC_LANES])
{
    enum { HALF = VEC_LANES / 2, ROUNDS = VEC_LANES == 16 ? 4 : 3 };
    const __m512i low = (__m512i)ZIP_LOW, high = (__m512i)(ZIP_LOW + (ireal)HALF);
    FC_UNROLL
    for (int round = 0; round < ROUNDS; round++) {
        vec zipped[VEC_LANES];
        FC_UNROLL
        for (int i = 0; i < HALF; i++) {
            zipped[2 * i] = AVX(permutex2var)(rows[i], low, rows[i + HALF]);
            zipped[2 * i + 1] = AVX(permutex2var)(rows[i], high, rows[i + HALF]);
        }
        FC_UNROLL
        for (int i = 0; i < VEC_LANES; i++)
            rows[i] = zipped[i];
    }
}
