// Depthwise convolution, and other small groups, of channels-last images. A thread keeps the taps
// of V input channels in registers and works on a small tile of pixels, reading each input once.
// In a VOLUME it does so for each plane of the taps in turn.
#include "images.cuh"

enum { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT };  // PASS

constexpr int V = PACK, TAPS = ROW_TAPS * COL_TAPS;
constexpr int FILTER_SIZE = GROUP_CHANNELS * PLANE_TAPS * TAPS;
constexpr bool BACK = PASS == INPUT_GRADIENT;
using Input = Loaded<V, TYPE_A>;

// A group's channels on the side that windows are read from, and on the other.
constexpr int INS = BACK ? GROUP_FILTERS : GROUP_CHANNELS,
              OUTS = BACK ? GROUP_CHANNELS : GROUP_FILTERS;
// A thread's V inputs belong to V groups of one channel, or else all to one output.
constexpr int OWN = INS * OUTS == 1 ? V : 1, TERMS = V / OWN;

// A tile's pixels are DILATION apart, which makes the window dense. STRIDE or DILATION is 1.
template <int KERNEL_SIZE, int STRIDE, int DILATION, int TILE>
struct Axis {
    static constexpr int HALO = (KERNEL_SIZE - 1) / STRIDE;
    static constexpr int INPUTS = BACK ? TILE / STRIDE + HALO : (TILE - 1) * STRIDE + KERNEL_SIZE;

    Divisor tiles;
    int in_size, out_size, in_shift, out_shift;

    // The tap that joins an output of the tile to one of its inputs, or -1.
    static DEVICE constexpr int tap(int out, int in) {
        const int t = BACK ? out - (in - HALO) * STRIDE : in - out * STRIDE;
        return t >= 0 && t < KERNEL_SIZE ? t : -1;
    }

    static DEVICE int start(int tile) {
        return tile / DILATION * TILE * DILATION + tile % DILATION;
    }
    DEVICE int out(int tile, int i) const { return start(tile) + out_shift + i * DILATION; }
    DEVICE int in(int tile, int i) const {
        return (BACK ? start(tile) / STRIDE : start(tile) * STRIDE) + in_shift + i * DILATION;
    }
};

using Rows = Axis<ROW_TAPS, ROW_STRIDE, ROW_DILATION, ROW_TILE>;
using Cols = Axis<COL_TAPS, COL_STRIDE, COL_DILATION, COL_TILE>;

struct Planes {
    int in_size;
    Divisor out_size, stride;
    int dilation, before;

    // The input plane that a tap joins to an output plane, or -1. Both count through the batch.
    DEVICE int in(int out, int tap) const {
        if constexpr (!VOLUME) return out;
        int z = out_size.peel(out);
        if constexpr (BACK) {
            z += before - tap * dilation;
            if (z < 0 || stride.peel(z)) return -1;
        } else {
            z = z * stride.value + tap * dilation - before;
        }
        return within(z, in_size) ? out * in_size + z : -1;
    }
};

struct Depthwise {
    Rows rows;
    Cols cols;
    Planes planes;
    int tiles;
    int channel_stride, tap_stride;  // within a filter
    Activation activation;
};

// threadIdx.x and blockIdx.x run over the channels of whole groups, and y over tiles.
DEVICE int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
DEVICE int threads() { return blockDim.x * blockDim.y; }

struct Tile {
    const Depthwise& p;
    int row, col, image;

    DEVICE Tile(const Depthwise& p, int number) : p(p) {
        col = p.cols.tiles.peel(number);
        row = p.rows.tiles.peel(number);
        image = number;
    }

    DEVICE bool has(int i, int j) const {
        return within(p.rows.out(row, i), p.rows.out_size) &&
               within(p.cols.out(col, j), p.cols.out_size);
    }

    DEVICE int offset(int i, int j) const {
        const int y = image * p.rows.out_size + p.rows.out(row, i);
        return (y * p.cols.out_size + p.cols.out(col, j)) * OUT_CHANNELS;
    }

    // Calls visit(i, j, tap, input) for every product of the tile with one plane of the taps.
    template <typename Visit>
    DEVICE void sweep(const TYPE_A* x, int plane_tap, Visit visit) const {
        const int source = p.planes.in(image, plane_tap);
        if (VOLUME && source < 0) return;
        EACH(r, Rows::INPUTS) {
            const int y = p.rows.in(row, r);
            const int first = (source * p.rows.in_size + y) * p.cols.in_size + p.cols.in(col, 0);
            const TYPE_A* line = x + first * IN_CHANNELS;
            EACH(c, Cols::INPUTS) {
                const bool inside =
                    within(y, p.rows.in_size) && within(p.cols.in(col, c), p.cols.in_size);
                const auto input = load<V>(line + c * COL_DILATION * IN_CHANNELS, inside);
                EACH(i, ROW_TILE) EACH(j, COL_TILE) {
                    const int u = Rows::tap(i, r), v = Cols::tap(j, c);
                    if (u >= 0 && v >= 0) visit(i, j, u * COL_TAPS + v, input);
                }
            }
        }
    }
};

#define EACH_TILE(number) \
    ROLLED for (int number = blockIdx.y * blockDim.y + threadIdx.y; number < p.tiles; \
                number += gridDim.y * blockDim.y)

DEVICE void convolve(const TYPE_A* x, const TYPE_B* w, const float* bias,
                     const TYPE_RESIDUAL* residual, TYPE_C* y, const Depthwise& p) {
    constexpr int PITCH = FILTER_SIZE | 1;  // odd, to avoid bank conflicts
    const int first = blockIdx.x * blockDim.x * OWN, mine = threadIdx.x * OWN, out = first + mine;
    const int filters = min((int)blockDim.x * OWN, OUT_CHANNELS - first) / OUTS * GROUP_FILTERS;
    float* staged = (float*)shared_memory();
    for (int i = thread(); i < filters * FILTER_SIZE; i += threads()) {
        staged[i / FILTER_SIZE * PITCH + i % FILTER_SIZE] =
            load<1>(w + (first / OUTS * GROUP_FILTERS * FILTER_SIZE + i))[0];
    }
    __syncthreads();
    if (out >= OUT_CHANNELS) return;

    float taps[TAPS][V];
    const auto take_taps = [&](int term, int plane_tap) {
        EACH(t, TAPS) EACH(v, V) {
            const int in = term + v % TERMS, own = mine + v % OWN;
            const int filter = BACK ? own / OUTS * INS + in : own, channel = BACK ? own % OUTS : in;
            const int u = plane_tap * TAPS + t;
            const int tap = GROUP_CHANNELS == 1 ? u : channel * p.channel_stride + u * p.tap_stride;
            taps[t][v] = staged[filter * PITCH + tap];
        }
    };
    constexpr bool ALL_TAPS_FIT = INS == TERMS && PLANE_TAPS == 1;
    if (ALL_TAPS_FIT) take_taps(0, 0);
    const auto offsets = load<OWN>(bias + out, bias);

    EACH_TILE(number) {
        const Tile tile(p, number);
        Pack<OWN> sums[ROW_TILE][COL_TILE];
        EACH(i, ROW_TILE) EACH(j, COL_TILE) sums[i][j] = offsets;
        ROLLED for (int step = 0; step < INS / TERMS * PLANE_TAPS; step++) {
            const int term = step / PLANE_TAPS * TERMS, plane_tap = step % PLANE_TAPS;
            if (!ALL_TAPS_FIT) take_taps(term, plane_tap);
            tile.sweep(x + out / OUTS * INS + term, plane_tap,
                       [&](int i, int j, int tap, const Input& input) {
                           EACH(v, V) sums[i][j][v % OWN] += taps[tap][v] * input[v];
                       });
        }
        if (residual) EACH(i, ROW_TILE) EACH(j, COL_TILE) {
            const auto extra = load<OWN>(residual + out + tile.offset(i, j), tile.has(i, j));
            EACH(v, OWN) sums[i][j][v] += extra[v];
        }
        EACH(i, ROW_TILE) EACH(j, COL_TILE) {
            EACH(v, OWN) sums[i][j][v] = p.activation(sums[i][j][v]);
            if (tile.has(i, j)) store(y + out + tile.offset(i, j), sums[i][j]);
        }
    }
}

// One of a thread's sums, without the outputs past the edge.
DEVICE float plain_sum(const TYPE_A* x, const TYPE_B* grad, int tap, const Depthwise& p) {
    float sum = 0;
    EACH_TILE(number) {
        const Tile tile(p, number);
        const int source = p.planes.in(tile.image, blockIdx.x % PLANE_TAPS);
        if (source < 0) continue;
        ROLLED for (int i = 0; i < ROW_TILE; i++) ROLLED for (int j = 0; j < COL_TILE; j++) {
            const int row = p.rows.in(tile.row, i * ROW_STRIDE + tap / COL_TAPS);
            const int col = p.cols.in(tile.col, j * COL_STRIDE + tap % COL_TAPS);
            const int pixel = (source * p.rows.in_size + row) * p.cols.in_size + col;
            const bool inside = within(row, p.rows.in_size) && within(col, p.cols.in_size);
            if (!tile.has(i, j)) continue;
            sum += load<1>(grad + tile.offset(i, j))[0] *
                   load<1>(x + pixel * IN_CHANNELS, inside)[0];
        }
        if (sum != sum) break;
    }
    return sum;
}

// A thread sums V of the (filter, channel) planes of the gradient, and each row of blocks leaves
// its own partial sums in `parts`. Neighbouring blocks share out the planes of the taps.
DEVICE void correlate(const TYPE_A* x, const TYPE_B* grad, float* parts, const Depthwise& p) {
    const int plane_tap = blockIdx.x % PLANE_TAPS;
    const int first = blockIdx.x / PLANE_TAPS * blockDim.x * V, plane = first + threadIdx.x * V;
    const int planes = OUT_CHANNELS * INS, out = plane / INS;
    float sums[TAPS][V] = {}, total = 0;
    x += out / OUTS * INS + plane % INS;
    if (plane < planes) EACH_TILE(number) {
        const Tile tile(p, number);
        Loaded<OWN, TYPE_B> grads[ROW_TILE][COL_TILE];
        EACH(i, ROW_TILE) EACH(j, COL_TILE) {
            grads[i][j] = load<OWN>(grad + out + tile.offset(i, j), tile.has(i, j));
        }
        tile.sweep(x, plane_tap, [&](int i, int j, int tap, const Input& input) {
            EACH(v, V) sums[tap][v] += grads[i][j][v % OWN] * input[v];
        });
    }
    float *staged = (float*)shared_memory(), *mine = staged + thread() * V * TAPS;
    EACH(t, TAPS) EACH(v, V) total += mine[v * TAPS + t] = sums[t][v];
    // An output past the edge counts as zero, which makes a NaN if its window holds an Inf.
    if (total != total) ROLLED for (int i = 0; i < V * TAPS; i++) {
        const int v = i / TAPS;
        if (mine[i] != mine[i]) mine[i] = plain_sum(x + v, grad + out + v % OWN, i % TAPS, p);
    }
    __syncthreads();
    parts += blockIdx.y * planes * PLANE_TAPS * TAPS + plane_tap * TAPS * p.tap_stride;
    for (int i = thread(); i < min((int)blockDim.x * V, planes - first) * TAPS; i += threads()) {
        float sum = 0;
        for (int s = 0; s < blockDim.y; s++) sum += staged[s * blockDim.x * V * TAPS + i];
        const int at = first + i / TAPS;
        parts[at / INS * FILTER_SIZE + at % INS * p.channel_stride + i % TAPS * p.tap_stride] = sum;
    }
}

// For the weight gradient, `w` is the output's gradient.
KERNEL(128, BLOCKS) depthwise(const TYPE_A* x, const TYPE_B* w, const float* bias,
                              const TYPE_RESIDUAL* residual, TYPE_C* y, PARAMETERS Depthwise p) {
    await_earlier_kernels();
    if constexpr (PASS == WEIGHT_GRADIENT) correlate(x, w, (float*)y, p);
    else convolve(x, w, bias, residual, y, p);
}

#include "sum_splits.cuh"
