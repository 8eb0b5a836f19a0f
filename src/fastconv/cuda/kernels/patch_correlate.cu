// Convolution of few channels, and its input gradient at stride 1. A product's rows are one row of
// a tile's pixels. A block first puts its slab's weights in shared memory, where they stay.
#include "patch.cuh"

constexpr int STEPS = (TERMS + 7) / 8;
constexpr int STAGE = STEM ? 4 : ROW_TAPS;
constexpr int RUN = COLUMN_TILES % 2 ? 2 : 4, V = FILTERS % RUN ? 1 : RUN;

// The weights of four steps are a plane of swizzled rows, and their corrections the next one.
constexpr int PLANE_BYTES = WIDTH * 128, PLANES = SPLIT ? 2 : 1, QUARTETS = (STEPS + 3) / 4;
constexpr int GROUP_BYTES = QUARTETS * PLANES * PLANE_BYTES;

using Sums = float[ROWS * WIDTH / 2];  // by row, and then as the tensor cores leave them

// Any order of a product's terms and pixels will do. These suit the banks and wide loads.
DEVICE int term_of(int quad_lane, int word) {
    return STEM ? quad_lane + 4 * word : 2 * quad_lane + word;
}
DEVICE int own_col(int which) {
    return COL_STRIDE * PIXEL_PITCH % 4 == 2 ? lane() / 4 * 2 + which : lane() / 4 + 8 * which;
}

// A thread takes one word of every few columns' rows, all before it stores any.
DEVICE void stage_weights(char* staged, const float* w, const Layer& p) {
    constexpr int TURNS = (WIDTH + WARPS - 1) / WARPS;
    EACH(own, SLAB_GROUPS) {
        float values[QUARTETS][TURNS];
        EACH(q, QUARTETS) EACH(turn, TURNS) {
            const int n = turn * WARPS + threadIdx.x / 32;
            const int filter = first_filter() + column_of_sum<RUN>(n);
            const int k = 32 * q + lane() / 8 * 8 + term_of(lane() % 4, lane() / 4 % 2);
            const float* weight = w + p.weight(first_group() + own, filter, term_at(k));
            values[q][turn] = load<1>(weight, n < WIDTH && k < TERMS && filter < FILTERS)[0];
        }
        EACH(q, QUARTETS) EACH(turn, TURNS) {
            const int n = turn * WARPS + threadIdx.x / 32;
            char* plane = staged + own * GROUP_BYTES + q * PLANES * PLANE_BYTES;
            float* word = (float*)(plane + swizzled(n, lane() / 4)) + lane() % 4;
            const float high = round_to_tf32(values[q][turn]);
            if (n < WIDTH) word[0] = high;
            if (n < WIDTH && SPLIT) word[PLANE_BYTES / 4] = b_correction(values[q][turn], high);
        }
    }
    if constexpr (ENGINE == WARPGROUP) publish_shared();
}

DEVICE Left read_step(const float* row, int step) {
    Left a;
    EACH(which, 2) {
        const float* window = row + window_at(0, own_col(which));
        if (STEM) EACH(word, 2) {
            const int mine = term_of(lane() % 4, word);
            const float* term = window + term_offset(8 * step, mine);
            a.set(2 * word + which, load<1>(term, 8 * step + mine < TERMS)[0]);
        } else {
            const auto pair = load<2>(window + term_of(lane() % 4, 0) + term_offset(8 * step, 0));
            EACH(word, 2) a.set(2 * word + which, pair[word]);
        }
    }
    return a;
}

DEVICE const char* plane_of(const char* weights, unsigned step) {
    return weights + step / 4 * PLANES * PLANE_BYTES;
}

// Both engines add COUNT steps from `first` on. A row's fragments start SPACING after the last's.
template <int COUNT, int SPACING>
DEVICE void on_warp(Sums& sums, const Left* a, const char* weights, int first) {
    EACH(j, COLUMN_TILES) {
        Right b[COUNT];
        EACH(s, COUNT) {
            const char* plane = plane_of(weights, first + s) + lane() / 16 % PLANES * PLANE_BYTES;
            const int chunk = (first + s & 3) * 2 + lane() / 8 % 2;
            load_matrices(b[s].words, plane + swizzled(8 * j + lane() % 8, chunk));
        }
        EACH(row, ROWS) add_stage(sums + (row * COLUMN_TILES + j) * 4, a + row * SPACING, b);
    }
}

template <int COUNT, int SPACING, int HEIGHT>
DEVICE void on_warpgroup(float* sums, Left* a, const char* weights, int first) {
    using Row = float[WIDTH / 2];
    // If these are left unset, ptxas can take one row's products for another's.
    Row stage[HEIGHT] = {};
    Row* const target = SPLIT ? stage : (Row*)sums;
    EACH(i, (HEIGHT - 1) * SPACING + COUNT) {
        pin(a[i].high);
        if (SPLIT) pin(a[i].correction);
    }
    EACH(row, HEIGHT) pin(target[row]);
    group_begin();
    if (SPLIT) {
        EACH(s, COUNT) EACH(row, HEIGHT) {
            const char* plane = plane_of(weights, first + s) + PLANE_BYTES;
            const float* words = a[row * SPACING + s].correction;
            group_multiply<WIDTH, Bf16>(target[row], words, plane, first + s & 3, s);
        }
        group_begin();  // products of different shapes are not ordered by themselves
    }
    EACH(s, COUNT) EACH(row, HEIGHT) {
        const char* plane = plane_of(weights, first + s);
        const float* words = a[row * SPACING + s].high;
        group_multiply<WIDTH, float>(target[row], words, plane, first + s & 3, 1);
    }
    group_commit();
    group_wait();
    EACH(row, HEIGHT) pin(target[row]);
    if (SPLIT) EACH(i, HEIGHT * WIDTH / 2) sums[i] += stage[i / (WIDTH / 2)][i % (WIDTH / 2)];
}

// With wgmma, the registers hold the fragments and the stage's sums of only so many rows at once.
constexpr int HEIGHT = ENGINE == WARP || (!STEM && WIDTH <= 32) ? ROWS : 1;

template <int COUNT>
DEVICE void multiply_stage(Sums& sums, const float* patch, const char* weights, int first) {
    constexpr int SPACING = STEM ? COUNT : ROW_STRIDE, READS = (HEIGHT - 1) * SPACING + COUNT;
    UNROLL for (int row = 0; row < ROWS; row += HEIGHT) {
        const float* top = patch + window_at(row, 0);
        Left a[READS];
        EACH(i, READS) {
            if (STEM) a[i] = read_step(top + window_at(i / COUNT, 0), first + i % COUNT);
            else a[i] = read_step(top + i * ROW_PITCH, first);
        }
        if constexpr (ENGINE == WARP) on_warp<COUNT, SPACING>(sums, a, weights, first);
        else on_warpgroup<COUNT, SPACING, HEIGHT>(sums + row * WIDTH / 2, a, weights, first);
    }
}

// Unrolled, the stages of wgmma or of a long stem would overlap, and outgrow the registers.
DEVICE void multiply(Sums& sums, const float* patch, const char* weights) {
    constexpr int STAGES = STEPS / STAGE, REST = STEPS % STAGE;
    const auto run_stage = [&](int i) { multiply_stage<STAGE>(sums, patch, weights, i * STAGE); };
    if (STEM || ENGINE == WARPGROUP) ROLLED for (int i = 0; i < STAGES; i++) run_stage(i);
    else EACH(i, STAGES) run_stage(i);
    if constexpr (REST > 0) multiply_stage<REST>(sums, patch, weights, STEPS - REST);
}

DEVICE float plain_sum(int i, const float* patch, const float* w, int group, const Layer& p) {
    const int n = i / 4 % COLUMN_TILES * 8 + lane() % 4 * 2 + i % 2;
    const int filter = first_filter() + column_of_sum<RUN>(n);
    const float* window = patch + window_at(i / (WIDTH / 2), own_col(i / 2 % 2));
    float sum = 0;
    ROLLED for (int k = 0; k < TERMS && filter < FILTERS && sum == sum; k++) {
        sum += window[term_offset(k, 0)] * w[p.weight(group, filter, term_at(k))];
    }
    return sum;
}

struct Results {
    const float* bias;
    const TYPE_RESIDUAL* residual;
    TYPE_C* y;

    DEVICE void write(const Sums& sums, const Layer& p, const Corner& at, int group) const {
        const int corner = (at.image * p.out.height + at.y) * p.out.width + at.x;
        EACH(run, WIDTH / 4 / RUN) UNROLL for (int first = 0; first < RUN; first += V) {
            const int filter = first_filter() + (4 * run + lane() % 4) * RUN + first;
            const bool exists = FILTERS % WIDTH == 0 || filter < FILTERS;
            const int channel = group * FILTERS + filter;
            const auto offsets = load<V>(bias + channel, bias && exists);
            const auto wanted = [&](int row, int which) {
                return exists && at.y + row < p.out.height && at.x + own_col(which) < p.out.width;
            };
            const auto place = [&](int row, int which) {
                return (corner + row * p.out.width + own_col(which)) * GROUPS * FILTERS + channel;
            };
            Loaded<V, TYPE_RESIDUAL> extra[ROWS][2] = {};
            if (residual) EACH(row, ROWS) EACH(which, 2) {
                extra[row][which] = load<V>(residual + place(row, which), wanted(row, which));
            }
            EACH(row, ROWS) EACH(which, 2) {
                Pack<V> values;
                EACH(v, V) {
                    const int n = run * RUN + first + v;
                    const float sum = sums[row * WIDTH / 2 + n / 2 * 4 + 2 * which + n % 2];
                    values[v] = activated(p.activation, sum + (extra[row][which][v] + offsets[v]));
                }
                if (wanted(row, which)) store(y + place(row, which), values);
            }
        }
    }
};

KERNEL(32 * WARPS, 1) correlate(const float* x, const float* w, const float* bias,
                                const TYPE_RESIDUAL* residual, TYPE_C* y, PARAMETERS Layer p) {
    char* const weights = shared_memory();
    float* const patch = (float*)(weights + SLAB_GROUPS * GROUP_BYTES + warp() * WARP_BYTES);
    const Results results = {bias, residual, y};
    int number = uniform(first_tile());
    await_earlier_kernels();
    if (number < p.tiles) fetch_patch(patch, x, p, Corner(p, number));
    stage_weights(weights, w, p);
    __syncthreads();
    // Four warps multiply together, so one that has no tile goes through the motions.
    ROLLED while (number / 4 * 4 < p.tiles) {
        const Corner at(p, number);
        const bool exists = number < p.tiles;
        number += tile_step();
        await_copies();
        __syncwarp();
        ROLLED for (int own = 0; own < SLAB_GROUPS; own++) {
            const int group = first_group() + own;
            const float* channels = patch + own * CHANNELS;
            Sums sums = {};
            multiply(sums, channels, weights + own * GROUP_BYTES);
            if (!exists) continue;
            mend_nans(sums, [&](int i) { return plain_sum(i, channels, w, group, p); });
            __syncwarp();
            const bool last = own == SLAB_GROUPS - 1;
            if (last && number < p.tiles) fetch_patch(patch, x, p, Corner(p, number));
            results.write(sums, p, at, group);
            __syncwarp();
        }
    }
}
