// One stage's products, on whichever unit the card has. All three leave a lane with columns
// 8j + 2 * (lane % 4) + {0, 1} of its two rows in sums[4j + 2 * row + {0, 1}].
#pragma once
#include "gemm_problem.cuh"

constexpr int STAGING_WARPS = 4;
constexpr int PLANES = SPLIT ? 2 : 1;

// A stage of few channels takes several taps, each with its own STEPS and its own tile of b.
#ifndef STAGE_TAPS
#define STAGE_TAPS 1
#endif
constexpr int PRODUCTS = STEPS * STAGE_TAPS;
using Fragments = float[STAGE_TAPS == 1 ? 16 : 8 * STAGE_TAPS];

DEVICE float high_part(float x) { return ENGINE == PLAIN ? x : round_to_tf32(x); }

// Stores values of b in shared memory, in the form that the products read.
template <int WIDTH, int V>
DEVICE void stage_words(TYPE_PRODUCT* address, const Pack<V>& values) {
    Pack<V> high, correction;
    EACH(v, V) high[v] = HALF ? values[v] : high_part(values[v]);
    store(address, high);
    if constexpr (SPLIT) {
        EACH(v, V) correction[v] = b_correction(values[v], high[v]);
        store(address + WIDTH * 32, correction);
    }
}

// A lane holds one word of each 16-byte chunk of a's floats, and rounds those of two neighbouring
// chunks into one word. So a row of b keeps its values in these places.
DEVICE int place_in_row(int chunk, int word) {
    return HALF ? chunk / 2 * 8 + 2 * word + chunk % 2 : 4 * chunk + word;
}
DEVICE int chunk_at(int place) { return HALF ? place / 8 * 2 + place % 2 : place / 4; }
DEVICE int word_at(int place) { return HALF ? place % 8 / 2 : place % 4; }

// The registers of a multiplying thread, once the staging warps keep only `staging` each.
DEVICE constexpr int spare_registers(int warps, int blocks, int staging) {
    const int groups = warps / 4, given = 512 / blocks / (groups + 1) / 8 * 8;
    return (given + (given - staging) / groups) / 8 * 8;
}

// Only wgmma takes a DEPTH other than 32. With BOX_CHANNELS, b is N-major, in TMA boxes that wide.
template <int WIDTH, int BOX_CHANNELS = 0>
struct Engine {
    // Tensor cores round their sums toward zero, so float32 work adds each stage up outside them.
    static constexpr bool BY_STAGE = SPLIT || ENGINE == PLAIN;

    float sums[WIDTH / 2], stage_sums[WIDTH / 2];
    float high[4 * PRODUCTS], correction[4 * PRODUCTS];

    DEVICE void clear() { EACH(i, WIDTH / 2) sums[i] = 0; }

    // `a` is [chunk][row]. Its words are floats, unless they are PAIRS of 16-bit values already.
    template <bool PAIRS>
    DEVICE void take(const Fragments& a) {
        EACH(i, 4 * PRODUCTS) {
            if constexpr (PAIRS) high[i] = a[i];
            else if constexpr (!HALF) high[i] = high_part(a[i]);
            else high[i] = round_pair<TYPE_PRODUCT>(a[2 * i - i % 2], a[2 * i - i % 2 + 2]);
            if constexpr (SPLIT) correction[i] = a_correction(a[i], high[i]);
        }
    }

    // May return before the products are done.
    DEVICE void start(const char* b) {
        auto& target = BY_STAGE ? stage_sums : sums;
        if constexpr (ENGINE == WARPGROUP) {
            on_warpgroup(target, b);
        } else {
            EACH(i, WIDTH / 2) stage_sums[i] = 0;
            if constexpr (ENGINE == PLAIN) on_plain_units(target, b);
            // The small terms go first, while the sums that they are truncated to are small too.
            if constexpr (SPLIT) on_warp<Bf16>(target, correction, b + WIDTH * 128);
            if constexpr (ENGINE == WARP) on_warp<TYPE_PRODUCT>(target, high, b);
        }
    }

    DEVICE void wait() {
        if constexpr (ENGINE == WARPGROUP) {
            group_wait();
            pin(BY_STAGE ? stage_sums : sums);
        }
    }

    DEVICE void add_up() {
        if (BY_STAGE) EACH(i, WIDTH / 2) sums[i] += stage_sums[i];
    }

    DEVICE void on_warpgroup(float (&d)[WIDTH / 2], const char* b) {
        pin(high);
        if constexpr (SPLIT) pin(correction);
        else pin(d);
        const auto tile = [&](int s) { return b + s / STEPS * PLANES * WIDTH * B_ROW_BYTES; };
        group_begin();
        if constexpr (SPLIT) {
            EACH(s, PRODUCTS) {
                const char* plane = tile(s) + WIDTH * 128;
                group_multiply<WIDTH, Bf16>(d, correction + 4 * s, plane, s % STEPS, s);
            }
            group_begin();  // products of different shapes are not ordered by themselves
        }
        EACH(s, PRODUCTS) {
            constexpr int ROW = BOX_CHANNELS ? 2 * BOX_CHANNELS : B_ROW_BYTES;
            constexpr int BOX = 2 * BOX_CHANNELS * DEPTH;
            group_multiply<WIDTH, TYPE_PRODUCT, ROW, BOX>(d, high + 4 * s, tile(s), s % STEPS, 1);
        }
        group_commit();
    }

    template <typename T>
    static DEVICE void on_warp(float (&d)[WIDTH / 2], const float* a, const char* b) {
        EACH(half, STEPS / 2) EACH(j, WIDTH / 8) {
            float words[4];
            const int chunk = 4 * half + lane() / 8;
            load_matrices(words, b + swizzled<B_ROW_BYTES>(8 * j + lane() % 8, chunk));
            EACH(s, 2) warp_multiply<T>(d + 4 * j, a + 8 * half + 4 * s, words + 2 * s);
        }
    }

    DEVICE void on_plain_units(float (&d)[WIDTH / 2], const char* b) const {
        EACH(chunk, 8) {
            float a[2][4];
            EACH(r, 2) EACH(word, 4) {
                a[r][word] = __shfl_sync(ALL_LANES, high[2 * chunk + r], lane() / 4 * 4 + word);
            }
            EACH(j, WIDTH / 8) EACH(e, 2) {
                const int n = 8 * j + lane() % 4 * 2 + e;
                const auto words = load<4>((const float*)(b + swizzled(n, chunk)));
                EACH(r, 2) EACH(word, 4) d[4 * j + 2 * r + e] += a[r][word] * words[word];
            }
        }
    }
};
