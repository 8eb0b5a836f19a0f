// What the two products for layers of few channels share. Such a layer would fill little of a GEMM
// tile, so each warp has a tile of its own, of ROWS x COLS outputs. It copies the patch of input
// under that to shared memory, and reads every window's terms from there.
//
// A block takes a slab of the channels: SLAB_GROUPS groups, and WIDTH filters of each.
#pragma once
#include "fragments.cuh"

constexpr int COLS = 16, TAPS = ROW_TAPS * COL_TAPS, TERMS = TAPS * CHANNELS;
constexpr int PATCH_ROWS = (ROWS - 1) * ROW_STRIDE + ROW_TAPS;
constexpr int PATCH_COLS = (COLS - 1) * COL_STRIDE + COL_TAPS;
constexpr int ROW_PITCH = PATCH_COLS * PIXEL_PITCH;
constexpr int COLUMN_TILES = WIDTH / 8, FILTER_SLABS = (FILTERS + WIDTH - 1) / WIDTH;

// A stem's channels are too few to fill a product, whose terms then run on through the window.
constexpr bool STEM = CHANNELS % 8 != 0;
constexpr int WINDOW_ROW = COL_TAPS * CHANNELS;

struct Term {
    int row, col, channel;
};

// Outside stems, eight channels go down the window first. The rows of a tile then share what they
// read, so each value is split once.
DEVICE Term term_at(unsigned k) {
    if (STEM) return {int(k / WINDOW_ROW), int(k % WINDOW_ROW / CHANNELS), int(k % CHANNELS)};
    return {int(k / 8 % ROW_TAPS), int(k / 8 % TAPS / ROW_TAPS), int(k / 8 / TAPS * 8 + k % 8)};
}

// Where the window of one of the tile's outputs starts in the patch.
DEVICE int window_at(int row, int col) {
    return row * ROW_STRIDE * ROW_PITCH + col * COL_STRIDE * PIXEL_PITCH;
}

// Where term `first + mine` lies in a window. Only `mine`, which is under 8, differs among lanes.
DEVICE int term_offset(int first, int mine) {
    if (STEM) return first + mine + term_at(first + mine).row * (ROW_PITCH - WINDOW_ROW);
    const Term term = term_at(first);
    return term.row * ROW_PITCH + term.col * PIXEL_PITCH + term.channel + mine;
}

struct ImageSize {
    int height, width;
};

struct Layer {
    Divisor col_tiles, row_tiles;
    int tiles;
    ImageSize in, out;
    int top, left;  // the padding
    int w_origin, w_row, w_col, w_channel, w_filter, w_group;
    Activation activation;

    DEVICE int weight(int group, int filter, const Term& term) const {
        return w_origin + group * w_group + filter * w_filter + term.row * w_row +
               term.col * w_col + term.channel * w_channel;
    }
};

DEVICE int first_group() { return blockIdx.x / FILTER_SLABS * SLAB_GROUPS; }
DEVICE int first_filter() { return blockIdx.x % FILTER_SLABS * WIDTH; }

// Each four neighbouring tiles go to another block, so that a small layer uses the whole card.
DEVICE int first_tile() {
    return (threadIdx.x / 128 * gridDim.y + blockIdx.y) * 4 + threadIdx.x / 32 % 4;
}
DEVICE int tile_step() { return WARPS * gridDim.y; }

// The first of a tile's outputs.
struct Corner {
    int image, y, x;

    DEVICE Corner(const Layer& p, int number) {
        x = p.col_tiles.peel(number) * COLS;
        y = p.row_tiles.peel(number) * ROWS;
        image = number;
    }
};

// Starts to copy HEIGHT x LENGTH pixels, with zeros for those outside the image. TAKEN of each
// one's ALL channels land PITCH apart.
template <int HEIGHT, int LENGTH, int TAKEN, int ALL, int PITCH, typename T>
DEVICE void fetch_pixels(T* target, const T* source, ImageSize size, int image, int y, int x) {
    constexpr int V = TAKEN % 8 ? 1 : 16 / sizeof(T), CHUNKS = TAKEN / V;
    const int corner = ((image * size.height + y) * size.width + x) * ALL;
    UNROLL for (int first = 0; first < LENGTH * CHUNKS; first += 32) {
        const unsigned chunk = first % CHUNKS + lane();
        const int col = first / CHUNKS + int(chunk / CHUNKS), channel = chunk % CHUNKS * V;
        const T* from = source + (corner + col * ALL + channel);
        const int height = within(x + col, size.width) ? size.height : 0;
        if (col < LENGTH) EACH(row, HEIGHT) {
            T* to = target + (row * LENGTH + col) * PITCH + channel;
            start_copy<V * sizeof(T)>(to, from + row * size.width * ALL, within(y + row, height));
        }
    }
}

DEVICE void fetch_patch(float* patch, const float* x, const Layer& p, const Corner& at) {
    fetch_pixels<PATCH_ROWS, PATCH_COLS, SLAB_GROUPS * CHANNELS, GROUPS * CHANNELS, PIXEL_PITCH>(
        patch, x + first_group() * CHANNELS, p.in, at.image, at.y * ROW_STRIDE - p.top,
        at.x * COL_STRIDE - p.left);
}

// A lane's words of one 16x8x8 product.
struct Left {
    float high[4], correction[4];

    DEVICE void set(int word, float x) {
        high[word] = round_to_tf32(x);
        if constexpr (SPLIT) correction[word] = a_correction(x, high[word]);
    }
};

struct Right {
    float words[4];  // the high parts, and then the corrections

    DEVICE void set(int word, float x) {
        words[word] = round_to_tf32(x);
        if constexpr (SPLIT) words[2 + word] = b_correction(x, words[word]);
    }
};

// Tensor cores round their sums toward zero, so float32 work adds each stage up outside them. The
// small terms go first, while the sums that they are truncated to are small too.
template <int STEPS>
DEVICE void add_stage(float* sums, const Left* a, const Right (&b)[STEPS]) {
    float stage[4] = {};
    if (SPLIT) EACH(s, STEPS) warp_multiply<Bf16>(stage, a[s].correction, b[s].words + 2);
    EACH(s, STEPS) warp_multiply<float>(SPLIT ? stage : sums, a[s].high, b[s].words);
    if (SPLIT) EACH(i, 4) sums[i] += stage[i];
}
