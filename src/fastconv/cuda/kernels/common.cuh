// Vectors, division by a constant, and activations. Each struct that a kernel takes as a
// parameter is mirrored, field for field, by a tuple in ../planning.
#pragma once
#include "ptx.cuh"

// After `if constexpr`, these loops need braces: NVRTC 13 can discard the next loop with them.
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

constexpr unsigned ALL_LANES = 0xffffffff;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// V neighbouring values, moved by one instruction for every 16 bytes.
template <int V, typename T = float>
struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Pack {
    T values[V];
    DEVICE T& operator[](int i) { return values[i]; }
    DEVICE const T& operator[](int i) const { return values[i]; }
};

// Zeros unless `wanted`.
template <int V, typename T>
DEVICE Pack<V, T> load(const T* address, bool wanted = true) {
    Pack<V, T> pack = {};
    if (wanted) pack = *reinterpret_cast<const Pack<V, T>*>(address);
    return pack;
}

template <int V, typename T>
DEVICE void store(T* address, const Pack<V, T>& pack) {
    *reinterpret_cast<Pack<V, T>*>(address) = pack;
}

DEVICE bool within(int i, int size) { return (unsigned)i < (unsigned)size; }

// Divides numbers below 2^31 with a multiply and a shift.
struct Divisor {
    int value;
    unsigned magic, shift;

    DEVICE int divide(int n) const { return (__umulhi(n, magic) + n) >> shift; }

    // Removes the lowest digit from `n` and returns it.
    DEVICE int peel(int& n) const {
        const int rest = divide(n), digit = n - rest * value;
        n = rest;
        return digit;
    }
};

enum {
    NONE,
    RELU,
    RELU6,
    LEAKY_RELU,
    SILU,
    GELU,
    GELU_TANH,
    SIGMOID,
    TANH,
    HARDSIGMOID,
    HARDSWISH
};

// Comparisons, not fminf and fmaxf, so that NaN stays.
DEVICE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// A ROUGH program has 16-bit images. Half the bytes leave it half the time for each element, and its
// rounding hides the few bits that the approximate instructions lose.
#if ROUGH
DEVICE float exponential(float x) { return __expf(x); }
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float normal_cdf(float x) { return 0.5f + 0.5f * erff(0.70710678f * x); }
#else
DEVICE float exponential(float x) { return expf(x); }
DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float normal_cdf(float x) { return 0.5f * erfcf(-0.70710678f * x); }
#endif

// The activations are long and inlined, so a program has only ReLU and those in this set of bits.
#ifndef ACTIVATIONS
#define ACTIVATIONS 0
#endif

struct Activation {
    int code;
    float alpha, beta;

    static constexpr float GELU_LINEAR = 1.59576912f, GELU_CUBIC = 0.0713548163f;

    DEVICE bool is(int kind) const { return ACTIVATIONS >> kind & 1 && code == kind; }

    DEVICE float operator()(float x) const {
        if (is(RELU6)) return clamp(x, 0, 6);
        if (is(LEAKY_RELU)) return x < 0 ? alpha * x : x;
        if (is(SILU)) return x * sigmoid(x);
        if (is(GELU)) return x * normal_cdf(x);
        if (is(GELU_TANH)) return x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
        if (is(SIGMOID)) return sigmoid(x);
        if (is(TANH)) return tanhf(x);
        if (is(HARDSIGMOID)) return clamp(alpha * x + beta, 0, 1);
        if (is(HARDSWISH)) return x * clamp(x * (1.f / 6) + 0.5f, 0, 1);
        return x < (code == RELU ? 0 : -infinity()) ? 0 : x;
    }

    // `grad` times the slope at x.
    DEVICE float backward(float grad, float x) const {
        if (is(RELU6)) return x <= 0 || x >= 6 ? 0 : grad;
        if (is(LEAKY_RELU)) return x > 0 ? grad : alpha * grad;
        if (is(SILU)) return grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)));
        if (is(GELU)) return grad * (normal_cdf(x) + x * 0.39894228f * exponential(-0.5f * x * x));
        if (is(GELU_TANH)) {
            const float inner = x * (GELU_LINEAR + GELU_CUBIC * x * x);
            const float bell = sigmoid(inner) * sigmoid(-inner);
            const float rise = bell == 0 ? 0 : x * (GELU_LINEAR + 3 * GELU_CUBIC * x * x);
            return grad * (sigmoid(inner) + bell * rise);
        }
        if (is(SIGMOID)) return grad * sigmoid(x) * sigmoid(-x);
        if (is(TANH)) return grad * 4 * sigmoid(2 * x) * sigmoid(-2 * x);
        if (is(HARDSIGMOID)) {
            const float line = alpha * x + beta;
            return line <= 0 || line >= 1 ? 0 : alpha * grad;
        }
        if (is(HARDSWISH)) return x <= -3 ? 0 : x >= 3 ? grad : grad * (x * (1.f / 3) + 0.5f);
        return code == RELU && x <= 0 ? 0 : grad;
    }
};
