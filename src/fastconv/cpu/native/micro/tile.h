/* What the convolution micro-kernels share. Strides and offsets count bytes. */
#pragma once

#include <stdint.h>

/* result = clamp(sum + bias + addend). `bias` runs along the channels, and `addend` is laid out
 * like the result, which it may be. Either may be NULL. */
typedef struct {
    const char *bias, *addend;
    double low, high;
} fc_epilogue;

/* Channels-last pixels. Those outside [top, bottom) x [left, right) count as zero and are never
 * touched, so `data`, which is pixel (0, 0), need not exist. */
typedef struct {
    char *data;
    int64_t row, col;
    int64_t top, bottom, left, right;
} fc_patch;

#ifdef VEC_LANES
#define ITEM ((int64_t)sizeof(real))
#define CACHE_LINE 64
#define PANEL_VECTORS (VEC_REGISTERS / 8) /* the width of packed weights */

/* Keeps a running address in one register. Compilers otherwise work out every address of an
 * unrolled loop in advance, and spill them. */
#define OPAQUE(value) __asm__("" : "+r"(value))

FC_INLINE const real *at(const char *base, int64_t offset) { return (const real *)(base + offset); }

FC_INLINE int within(int64_t i, int64_t low, int64_t high) { return i >= low && i < high; }

/* A mask of the bits in [low, high), as far as they lie in [0, 31). */
FC_INLINE uint32_t bits_between(int64_t low, int64_t high)
{
    uint32_t below_high = high <= 0 ? 0 : high >= 31 ? 0x7FFFFFFF : (1u << high) - 1;
    return low <= 0 ? below_high : low >= 31 ? 0 : below_high >> low << low;
}

FC_INLINE vec vec_load_if(int present, const real *p, int64_t lanes)
{
    return __builtin_expect(present, 1) ? vec_load_upto(p, lanes) : vec_zero();
}

/* An epilogue at one vector of channels, in registers. */
typedef struct {
    vec bias, low, high;
    const char *addend;
} finisher;

FC_INLINE finisher finisher_at(const fc_epilogue *epilogue, int64_t channel, int64_t lanes)
{
    int64_t offset = channel * ITEM;
    return (finisher){
        epilogue->bias ? vec_load_upto(at(epilogue->bias, offset), lanes) : vec_zero(),
        vec_splat((real)epilogue->low),
        vec_splat((real)epilogue->high),
        epilogue->addend ? epilogue->addend + offset : NULL,
    };
}

FC_INLINE void finish(const finisher *with, vec sum, char *result, int64_t offset, int64_t lanes)
{
    sum += with->bias;
    if (with->addend)
        sum += vec_load_upto(at(with->addend, offset), lanes);
    vec_store_upto((real *)(result + offset), vec_min(with->high, vec_max(with->low, sum)), lanes);
}

/* Runs `call` for each vector of channels, with `lanes` a constant in all but the last. */
#define FOR_EACH_VECTOR(channel, lanes, channels, call)             \
    do {                                                            \
        int64_t channel = 0;                                        \
        for (; channel + VEC_LANES <= (channels); channel += VEC_LANES) { \
            const int64_t lanes = VEC_LANES;                        \
            call;                                                   \
        }                                                           \
        if (channel < (channels)) {                                 \
            const int64_t lanes = ((channels) - channel) % VEC_LANES; \
            call;                                                   \
        }                                                           \
    } while (0)
#endif
