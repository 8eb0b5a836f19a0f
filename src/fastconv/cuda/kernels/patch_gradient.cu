// The weight gradient of few channels. A product's rows are 16 terms of the window, and it sums
// over 8 pixels of a tile's row. A warp keeps all of its slab's sums in registers, and each row of
// blocks leaves its own partial sums in `parts`.
#include "patch.cuh"

constexpr int ROW_TILES = (TERMS + 15) / 16, PATCH_SIZE = (PATCH_ROWS * ROW_PITCH + 3) / 4 * 4;
constexpr int COUNT = SLAB_GROUPS * ROW_TILES * COLUMN_TILES * 4;

using Sums = float[COUNT];

// The weight that a lane's i-th sum belongs to.
struct Weight {
    int group, k, filter;

    DEVICE Weight(unsigned i, unsigned lane)
        : group(first_group() + i / 4 / COLUMN_TILES / ROW_TILES),
          k(i / 4 / COLUMN_TILES % ROW_TILES * 16 + i / 2 % 2 * 8 + lane / 4),
          filter(first_filter() + i / 4 % COLUMN_TILES * 8 + lane % 4 * 2 + i % 2) {}
};

// Half of each of the tile's rows. The rows of a product past the last term read the first ones.
DEVICE void multiply(Sums& sums, const float* patch, const TYPE_B* grads, int first_col) {
    const int col = first_col + lane() % 4;
    const int mine = lane() / 4;
    EACH(own, SLAB_GROUPS) {
        Right b[COLUMN_TILES][ROWS];
        EACH(j, COLUMN_TILES) EACH(row, ROWS) EACH(word, 2) {
            const TYPE_B* pixel = grads + (row * COLS + col + 4 * word) * GRAD_PITCH;
            b[j][row].set(word, load<1>(pixel + own * WIDTH + 8 * j + mine)[0]);
        }
        EACH(m, ROW_TILES) {
            Left a[ROWS];
            EACH(which, 2) {
                const int first = 16 * m + 8 * which;
                const int offset = term_offset(first < TERMS ? first : first - 8,
                                               first + mine < TERMS || !STEM ? mine : 0);
                const float* term = patch + window_at(0, col) + own * CHANNELS + offset;
                EACH(row, ROWS) EACH(word, 2) {
                    a[row].set(2 * word + which, term[window_at(row, 4 * word)]);
                }
            }
            EACH(j, COLUMN_TILES) {
                add_stage(sums + ((own * ROW_TILES + m) * COLUMN_TILES + j) * 4, a, b[j]);
            }
        }
    }
}

DEVICE float plain_sum(const Weight& weight, const float* x, const TYPE_B* grad, const Layer& p) {
    if (weight.k >= TERMS) return 0;
    const Term term = term_at(weight.k);
    x += weight.group * CHANNELS + term.channel;
    grad += weight.group * FILTERS + weight.filter;
    float sum = 0;
    ROLLED for (int number = first_tile(); number < p.tiles; number += tile_step()) {
        const Corner at(p, number);
        ROLLED for (int i = 0; i < ROWS * COLS; i++) {
            const int row = at.y + i / COLS, col = at.x + i % COLS;
            if (row >= p.out.height || col >= p.out.width) continue;
            const int y = row * ROW_STRIDE - p.top + term.row;
            const int place = col * COL_STRIDE - p.left + term.col;
            const int input = (at.image * p.in.height + y) * p.in.width + place;
            const int output = (at.image * p.out.height + row) * p.out.width + col;
            const bool inside = within(y, p.in.height) && within(place, p.in.width);
            sum += load<1>(x + input * GROUPS * CHANNELS, inside)[0] *
                   load<1>(grad + output * GROUPS * FILTERS)[0];
            if (sum != sum) return sum;
        }
    }
    return sum;
}

KERNEL(32 * WARPS, 1)
gradient(const float* x, const TYPE_B* grad, float* parts, PARAMETERS Layer p) {
    float* const patch = (float*)(shared_memory() + warp() * WARP_BYTES);
    TYPE_B* const grads = (TYPE_B*)(patch + PATCH_SIZE);
    Sums sums = {};
    await_earlier_kernels();
    ROLLED for (int number = uniform(first_tile()); number < p.tiles; number += tile_step()) {
        const Corner at(p, number);
        fetch_patch(patch, x, p, at);
        fetch_pixels<ROWS, COLS, SLAB_GROUPS * WIDTH, GROUPS * FILTERS, GRAD_PITCH>(
            grads, grad + first_group() * FILTERS + first_filter(), p.out, at.image, at.y, at.x);
        await_copies();
        __syncwarp();
        ROLLED for (int col = 0; col < COLS && at.x + col < p.out.width; col += 8) {
            multiply(sums, patch, grads, col);
        }
        __syncwarp();
    }
    mend_nans(sums, [&](int i) { return plain_sum(Weight(i, lane()), x, grad, p); });
    EACH(i, COUNT) patch[32 * i + lane()] = sums[i];
    __syncthreads();
    parts += blockIdx.y * GROUPS * FILTERS * TERMS;
    ROLLED for (int i = threadIdx.x; i < 32 * COUNT; i += 32 * WARPS) {
        float sum = 0;
        EACH(w, WARPS) sum += ((const float*)(shared_memory() + w * WARP_BYTES))[i];
        const Weight weight(i / 32, lane());
        if (weight.k < TERMS) parts[p.weight(weight.group, weight.filter, term_at(weight.k))] = sum;
    }
}

#include "sum_splits.cuh"
