// What all kernels on the tensor cores share: warps, split TF32, and a lane's sums.
#pragma once
#include "images.cuh"

enum { PLAIN, WARP, WARPGROUP };  // ENGINE

DEVICE int lane() { return threadIdx.x % 32; }
// Tells the compiler that a warp's lanes agree, and stops it from working the value out again.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp() { return uniform(threadIdx.x / 32); }

// The byte where 16-byte chunk `chunk` of a row lies in shared memory, in the swizzle that the
// tensor cores and TMA use for rows of BYTES.
template <int BYTES = 128>
DEVICE int swizzled(unsigned row, unsigned chunk) {
    return row * BYTES + (chunk ^ row / (128 / BYTES) % (BYTES / 16)) * 16;
}

// With x = high + low, a * b is a.high * b.high, one TF32 product, plus a.low * b.high +
// a.high * b.low. Those two are 2^-11 of it, so bfloat16 is enough, and one word holds both.
DEVICE float a_correction(float x, float high) { return round_pair<Bf16>(x - high, high); }
DEVICE float b_correction(float x, float high) { return round_pair<Bf16>(high, x - high); }

// The columns of b can be put in such an order that a lane's sums are runs of RUN neighbouring
// columns. Those go straight from its registers to memory.
template <int RUN>
DEVICE int column_of_sum(int n) {
    return n / (4 * RUN) * 4 * RUN + n % 8 / 2 * RUN + n % (4 * RUN) / 8 * 2 + n % 2;
}

// One instruction, in a program that has no activation but ReLU.
DEVICE float activated(const Activation& activation, float x) {
    return ACTIVATIONS ? activation(x) : max_or_nan(x, activation.code == RELU ? 0 : -infinity());
}

// Splitting turns an Inf into NaN, as does a zero that stands for a missing term. So each NaN is
// worked out again, by `plain_sum(i)`.
template <int COUNT, typename PlainSum>
DEVICE void mend_nans(float (&sums)[COUNT], PlainSum plain_sum) {
    float totals[4] = {};
    EACH(i, COUNT) totals[i % 4] += sums[i];
    const float total = totals[0] + totals[1] + totals[2] + totals[3];
    if (total == total) return;
    float spilled[COUNT];
    EACH(i, COUNT) spilled[i] = sums[i];
    ROLLED for (int i = 0; i < COUNT; i++) {
        if (spilled[i] != spilled[i]) spilled[i] = plain_sum(i);
    }
    EACH(i, COUNT) sums[i] = spilled[i];
}
