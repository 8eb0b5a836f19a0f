// The epilogue of a tile adds the bias and the residual, applies the activation, and stores it.
#pragma once
#include "gemm_problem.cuh"

struct Operands {
    const TYPE_A* a;
    const TYPE_B* b;
    const float* bias;
    const TYPE_RESIDUAL* residual;
    TYPE_C* c;
};

// The partial results of a split sum are floats, whatever the type of the whole.
DEVICE float* partial_sums(const Operands& o) { return (float*)o.c; }

// Splitting turns an Inf into NaN, so a NaN is worked out again with plain arithmetic.
DEVICE float plain_sum(const Problem& p, const Operands& o, const Tile& tile, int m, int n) {
    const Place row = p.phase().m.at(m);
    float sum = 0;
    ROLLED for (int k = tile.k; k < tile.k_end && sum == sum; k++) {
        const Place term = p.phase().k.at(k);
        if (PADDED && !p.inside(row.y + term.y, row.x + term.x, row.z + term.z)) continue;
        sum += load<1>(o.a + (tile.a + row.a + term.a))[0] *
               load<1>(o.b + (tile.b + term.other + n * p.b_column))[0];
    }
    return sum;
}

// A warp's results go through shared memory, a slab of columns at a time, so that its stores
// follow c's memory order.
template <int WIDTH>
struct Epilogue {
    static constexpr int SLAB = WIDTH < 32 ? WIDTH : 32;
    static constexpr int PITCH = SLAB + (C_STORES == C_ALONG_M ? 2 : 8);  // no bank conflicts
    static constexpr int V = C_STORES == C_FOUR_N ? 4 : 1, COUNT = SLAB / 2 / V;

    static DEVICE int row(int i) {
        return C_STORES == C_ALONG_M ? lane() % 16 : lane() / (SLAB / V) + i * (32 * V / SLAB);
    }

    static DEVICE int column(int i) {
        return C_STORES == C_ALONG_M ? lane() / 16 + 2 * i : lane() % (SLAB / V) * V;
    }

    // Returns whether the slab may hold a NaN.
    static DEVICE bool spill(float* slab, const float* sums) {
        float total = 0;
        EACH(j, SLAB / 8) EACH(r, 2) {
            const Pack<2> pair = {sums[4 * j + 2 * r], sums[4 * j + 2 * r + 1]};
            store(slab + own_row(r) * PITCH + 8 * j + lane() % 4 * 2, pair);
            total += pair[0] + pair[1];
        }
        return total != total;
    }

    static DEVICE void write(const Problem& p, const Operands& o, const Tile& tile,
                             const float (&sums)[WIDTH / 2], float* slab) {
        const int m = tile.row + warp() * 16, rows_left = p.phase().m.count - m;
        const int my_row = tile.c + p.phase().m.at(m + lane() % 16).other;
        ROLLED for (int s = 0; s < WIDTH / SLAB; s++) {
            const int n = tile.column + s * SLAB, columns_left = p.columns - n;
            if (rows_left <= 0 || columns_left <= 0) break;
            const auto wanted = [&](int i) {
                return row(i) < rows_left && column(i) < columns_left;
            };
            int offsets[COUNT];
            Pack<V> extra[COUNT] = {};
            EACH(i, COUNT) {
                const int start =
                    C_STORES == C_ALONG_M ? my_row : __shfl_sync(ALL_LANES, my_row, row(i));
                offsets[i] = start + (n + column(i)) * (C_STORES == C_ALONG_M ? p.c_column : 1);
            }
            if (o.residual) EACH(i, COUNT) {
                extra[i] = load_floats<V>(o.residual + offsets[i], wanted(i));
            }
            if (o.bias) EACH(i, COUNT) {
                const auto bias = load<V>(o.bias + tile.bias + n + column(i), wanted(i));
                EACH(v, V) extra[i][v] += bias[v];
            }
            bool suspect = false;
            EACH(t, WIDTH / SLAB) if (t == s) suspect = spill(slab, sums + t * SLAB / 2);
            __syncwarp();
            if (SPLIT && __any_sync(ALL_LANES, suspect)) {
                ROLLED for (int e = lane(); e < 16 * SLAB; e += 32) {
                    float& sum = slab[e / SLAB * PITCH + e % SLAB];
                    if (sum != sum && e / SLAB < rows_left && e % SLAB < columns_left) {
                        sum = plain_sum(p, o, tile, m + e / SLAB, n + e % SLAB);
                    }
                }
                __syncwarp();
            }
            EACH(i, COUNT) {
                auto values = load<V>(slab + row(i) * PITCH + column(i));
                EACH(v, V) values[v] = p.activation(values[v] + extra[i][v]);
                if (NARROW<TYPE_C> && p.splits.value > 1) {
                    if (wanted(i)) store(partial_sums(o) + offsets[i], values);
                } else if (wanted(i)) {
                    store(o.c + offsets[i], values);
                }
            }
            __syncwarp();
        }
    }
};

// For packed weights, whose columns are in the order of `column_of_sum`.
template <int WIDTH, int RUN>
struct DirectEpilogue {
    static constexpr int RUNS = WIDTH / 4 / RUN;
    // The residual's loads go out this many runs at a time, as registers allow.
    static constexpr int MOST = (WIDTH > 128 ? 32 : 64) / (RUN * sizeof(TYPE_RESIDUAL));
    static constexpr int BATCH = RUNS < MOST ? RUNS : MOST;

    static DEVICE void write(const Problem& p, const Operands& o, const Tile& tile,
                             float (&sums)[WIDTH / 2]) {
        if constexpr (SPLIT) mend_nans(sums, [&](int i) {
            const int m = tile.row + threadIdx.x / 32 * 16 + own_row(i / 2 % 2);
            const int n = tile.column + column_of_sum<RUN>(i / 4 * 8 + lane() % 4 * 2 + i % 2);
            return m < p.phase().m.count && n < p.columns ? plain_sum(p, o, tile, m, n) : 0;
        });
        const int n = tile.column + lane() % 4 * RUN, first_row = tile.row + warp() * 16;
        int starts[2], columns_left[2];
        EACH(r, 2) {
            const int m = first_row + own_row(r);
            starts[r] = tile.c + p.phase().m.at(m).other + n;
            columns_left[r] = m < p.phase().m.count ? p.columns - n : 0;
        }
        const auto run_of = [&](int column, int r) {
            Pack<RUN> run;
            EACH(v, RUN) run[v] = sums[column / 2 + v / 2 * 4 + 2 * r + v % 2];
            return run;
        };
        if (p.splits.value > 1) {
            UNROLL for (int column = 0; column < WIDTH; column += 4 * RUN) EACH(r, 2) {
                float* target = partial_sums(o) + starts[r] + column;
                if (column < columns_left[r]) store(target, run_of(column, r));
            }
            return;
        }
        UNROLL for (int first = 0; first < RUNS; first += BATCH) {
            Loaded<RUN, TYPE_RESIDUAL> extra[BATCH][2];
            EACH(i, BATCH) EACH(r, 2) {
                const int column = 4 * RUN * (first + i);
                const bool wanted = o.residual && column < columns_left[r];
                extra[i][r] = load<RUN>(o.residual + starts[r] + column, wanted);
            }
            EACH(i, BATCH) {
                const int column = 4 * RUN * (first + i);
                const bool biased = o.bias && column < columns_left[0];
                const auto bias = load<RUN>(o.bias + tile.bias + n + column, biased);
                EACH(r, 2) {
                    auto run = run_of(column, r);
                    EACH(v, RUN) run[v] += extra[i][r][v] + bias[v];
                    EACH(v, RUN) run[v] = activated(p.activation, run[v]);
                    if (column < columns_left[r]) store(o.c + starts[r] + column, run);
                }
            }
        }
    }
};
