// The one product behind convolution, both its gradients and matmul:
//
//     c[m, n] = activation(sum over k of a[m, k] * b[k, n] + bias[n] + residual[m, n])
//
// m and k are numbers of four digits, such as (image, row, column, 1) or (1, tap row, tap column,
// channel). Each digit has its own strides, so `a` is read in place from an image. A VOLUME has a
// fifth, the plane, above the row.
#pragma once
#include "fragments.cuh"

// Compile-time choices, which ../planning/gemm.py explains.
enum { A_SCALARS, A_FOUR_K, A_TWO_M };                   // A_LOADS
enum { B_ALONG_K, B_FOUR_K, B_ALONG_N };                 // B_LOADS
enum { C_ALONG_N, C_FOUR_N, C_ALONG_M };                 // C_STORES

// The tensor cores multiply values of TYPE_PRODUCT, where float stands for TF32. A stage is STEPS
// of their products, each over 8 words of k, and a column of b is one row of shared memory.
constexpr bool HALF = NARROW<TYPE_PRODUCT>;
constexpr int DEPTH = (HALF ? 16 : 8) * STEPS;
constexpr int B_ROW_BYTES = HALF && STEPS <= 2 ? 32 * STEPS : 128;

// What one value of an index adds to two offsets, and to the pixel that `a` is read at.
struct Place {
    int a, other, y, x, z;
};

struct Index {
    int count;
    Divisor inner, cols, rows, planes;
    int a_strides[5], other_strides[5];  // lowest digit first
    int y_step, x_step, z_step;
    Place origin;

    DEVICE int peel_plane(int& i) const { return VOLUME ? planes.peel(i) : 0; }

    DEVICE Place at(int i) const {
        const int digits[5] = {inner.peel(i), cols.peel(i), rows.peel(i), peel_plane(i), i};
        Place place = origin;
        EACH(d, 5) {
            place.a += digits[d] * a_strides[d];
            place.other += digits[d] * other_strides[d];
        }
        place.y += digits[2] * y_step;
        place.x += digits[1] * x_step;
        place.z += digits[3] * z_step;
        return place;
    }

    DEVICE int outer(int i) const {
        i = rows.divide(cols.divide(inner.divide(i)));
        return VOLUME ? planes.divide(i) : i;
    }
};

// A strided convolution's input gradient is one product for each phase of the stride.
struct Phase {
    Index m, k;  // `other` is the offset in c and in b
    Divisor row_tiles;
    int tiles;
};

constexpr int PHASES = VOLUME ? 8 : 4;  // in one launch

// A block's job: one tile of c, summed over one span of k.
struct Tile {
    int row, column, k, k_end, group;
    int a, b, c, bias;  // offsets
};

struct Problem {
    Phase phases[PHASES];
    Index batch;  // `other` is the offset in b
    Divisor column_tiles, groups, splits;
    int columns, span, height, width, depth;
    int a_group, b_group, c_group, b_column, c_column, c_batch, c_split;
    Activation activation;

    DEVICE const Phase& phase() const { return phases[blockIdx.y]; }

    DEVICE Tile tile(int number, int tile_rows, int tile_columns) const {
        Tile t;
        t.column = column_tiles.peel(number) * tile_columns;
        const int group = t.group = groups.peel(number);
        t.row = phase().row_tiles.peel(number) * tile_rows;
        const int split = splits.peel(number);
        const Place matrix = batch.at(number);
        t.k = split * span;
        t.k_end = t.k + min(span, phase().k.count - t.k);
        t.a = matrix.a + group * a_group;
        t.b = matrix.other + group * b_group;
        t.c = number * c_batch + group * c_group + split * c_split;
        t.bias = group * columns;
        return t;
    }

    DEVICE bool inside(int y, int x, int z) const {
        return within(y, height) && within(x, width) && (!VOLUME || within(z, depth));
    }
};

// A warp owns 16 rows of a tile, and each lane two of those, in the tensor cores' order. Any
// order will do as long as the results follow it, so A_TWO_M makes the two neighbours.
DEVICE int own_row(int which) {
    return A_LOADS == A_TWO_M ? lane() / 4 * 2 + which : lane() / 4 + 8 * which;
}
