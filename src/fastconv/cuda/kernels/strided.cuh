// Where the elements of strided operands lie, with 64-bit sizes.
#pragma once
#include "images.cuh"

constexpr int MAX_RANK = 8;

template <int OPERANDS>
struct Strided {
    long long count, sizes[MAX_RANK], strides[MAX_RANK][OPERANDS];  // innermost first
    Divisor divisors[MAX_RANK];                                     // for counts below 2^31
    int rank;

    DEVICE void locate(long long number, long long (&offsets)[OPERANDS]) const {
        EACH(o, OPERANDS) offsets[o] = 0;
        int small = number;
        for (int axis = 0; axis < rank; axis++) {
            long long digit;
            if (count >> 31) digit = number % sizes[axis], number /= sizes[axis];
            else digit = divisors[axis].peel(small);
            EACH(o, OPERANDS) offsets[o] += digit * strides[axis][o];
        }
    }
};

// With V > 1, the innermost axis counts packs, and an input's is contiguous or broadcast.
template <int V, typename T>
DEVICE Loaded<V, T> fetch(const T* address, long long stride, bool wanted) {
    if (V == 1 || stride) return load<V>(address, wanted);
    Loaded<V, T> pack;
    const auto value = load<1>(address, wanted)[0];
    if constexpr (NARROW<T>) {
        EACH(i, V / 2) pack.pairs[i] = round_pair<T>(value, value);
    } else {
        EACH(v, V) pack[v] = value;
    }
    return pack;
}
