// Convolution and its input gradient on Hopper's TMA, for channels-last images.
//
// A stage is DEPTH channels at one tap. TMA's im2col mode gathers a tile's pixels, padding
// included, into a patch, and neighbouring taps of a kernel row read that one patch at different
// offsets. The weights are packed beforehand, just as they will lie in shared memory, unless
// RAW_WEIGHTS says that TMA can bring them from where they are.
//
// A stage costs some 350 cycles however little it multiplies, so with few channels it takes a
// whole kernel row, of STAGE_TAPS. There is then one tile of columns, whose weights are contiguous.
#include "tma.cuh"

// How one phase's stages use shared memory.
struct Sweep {
    int halo;  // extra pixels in a patch for each row of results, if a kernel row shares it
    int patch_pixels, patch_bytes, patches, slots;
    int first_stage;  // among the packed weights
};

struct Correlation {
    Problem problem;
    Sweep sweeps[PHASES];
    int slots_offset, group_columns, packed_columns;
};

struct Maps {
    TensorMap of_phase[PHASES];  // with RAW_WEIGHTS there is one, and the second map is theirs
};

constexpr int USED_BYTES = DEPTH * sizeof(TYPE_A);  // of each pixel of a patch
constexpr int PIXEL_BYTES = USED_BYTES <= 64 ? USED_BYTES : 128;

// A patch needs no mbarrier: there are enough patches that a free slot means a free patch.
template <int WIDTH>
struct Stages {
    static constexpr int PLANE_BYTES = WIDTH * B_ROW_BYTES, BOX_CHANNELS = 0;
    static constexpr int B_BYTES = STAGE_TAPS * PLANES * PLANE_BYTES;
    const Correlation& c;
    const Sweep& sweep = c.sweeps[blockIdx.y];
    Ring ring{sweep.slots};
    const int first_patch = uniform(c.slots_offset), patch_bytes = uniform(sweep.patch_bytes);
    const int first_slot = uniform(first_patch + sweep.patches * patch_bytes);
    const int spacing = uniform(c.problem.phase().k.x_step), halo = uniform(sweep.halo);
    int patch = first_patch, shift = 0;  // the pixels from a patch's first tap to this one

    DEVICE Stages(const Correlation& c) : c(c) {}

    DEVICE char* b(int slot) const { return ring.at(first_slot + slot * B_BYTES); }

    DEVICE void advance() {
        ring.turn();
        if (STAGE_TAPS == 1 && (shift += spacing) <= halo) return;
        shift = 0;
        if ((patch += patch_bytes) == first_slot) patch = first_patch;
    }
};

template <int WIDTH>
struct Reader : Stages<WIDTH> {
    using Stages<WIDTH>::Stages;
    int pixel;  // in the patch, of the row that this lane names

    DEVICE void open(const Tile& tile) {
        const Divisor& cols = this->c.problem.phase().m.cols;
        const int row = 16 * warp() + lane() % 16;
        pixel = row + (cols.divide(tile.row + row) - cols.divide(tile.row)) * this->halo;
    }

    DEVICE void fetch(Fragments& values) {
        constexpr int LOADS = USED_BYTES / 32;
        int firsts[STAGE_TAPS];
        EACH(tap, STAGE_TAPS) {
            firsts[tap] = this->patch + swizzled<PIXEL_BYTES>(pixel + this->shift + tap, lane() / 16);
        }
        this->ring.await(LOADED);
        EACH(s, STAGE_TAPS * LOADS) {
            const char* row = this->ring.at(firsts[s / LOADS] ^ s % LOADS * 32);
            load_matrices((float(&)[4])values[4 * s], row);
        }
        this->advance();
    }
};

DEVICE long long plane_pitch(const Correlation& c) {
    return (long long)c.packed_columns * B_ROW_BYTES;
}

DEVICE const char* first_weights(const Correlation& c, const char* packed, const Tile& tile) {
    const long long column = tile.group * c.group_columns + tile.column;
    const int stage = c.sweeps[blockIdx.y].first_stage + tile.k / DEPTH;
    return packed + column * B_ROW_BYTES + stage * PLANES * plane_pitch(c);
}

// A small layer waits mostly for its weights, which can start for the L2 cache while the kernel
// before it runs. The blocks of the first row of tiles fetch them for all.
template <int WIDTH, int WARPS>
DEVICE void prefetch_weights(const Correlation& c, const char* packed) {
    if (RAW_WEIGHTS || blockIdx.x >= c.problem.phase().tiles) return;
    const Tile tile = c.problem.tile(blockIdx.x, WARPS * 16, WIDTH);
    const int planes = tile.row ? 0 : (tile.k_end - tile.k) / DEPTH * PLANES;
    ROLLED for (int plane = lane(); plane < planes; plane += 32) {
        prefetch_to_l2(first_weights(c, packed, tile) + plane * plane_pitch(c), WIDTH * B_ROW_BYTES);
    }
}

template <int WIDTH, int WARPS>
DEVICE void load_stages(const Correlation& c, const Maps& maps, const char* packed) {
    const Problem& p = c.problem;
    const Phase& phase = p.phase();
    Stages<WIDTH> stages(c);
    if (lane()) return;
    prefetch_map(maps.of_phase[blockIdx.y]);
    await_earlier_kernels();
    for (int number = blockIdx.x; number < phase.tiles; number += gridDim.x) {
        const Tile tile = p.tile(number, WARPS * 16, WIDTH);
        const Place corner = phase.m.at(tile.row);
        const int image = phase.m.outer(tile.row);
        const char* b = first_weights(c, packed, tile);
        ROLLED for (int k = tile.k; k < tile.k_end; k += DEPTH * STAGE_TAPS) {
            Mbarrier* loaded = stages.ring.barrier(LOADED);
            const int pixels = stages.shift == 0 ? stages.sweep.patch_pixels : 0;
            stages.ring.await(EMPTY);
            mbarrier_expect(loaded, stages.B_BYTES + pixels * PIXEL_BYTES);
            if constexpr (RAW_WEIGHTS) {
                tma_copy_tile(stages.b(stages.ring.slot), maps.of_phase[1], phase.k.at(k).other,
                              tile.group * p.columns + tile.column, loaded);
            } else if constexpr (STAGE_TAPS > 1) {
                tma_copy_bytes(stages.b(stages.ring.slot), b, stages.B_BYTES, loaded);
                b += stages.B_BYTES;
            } else EACH(plane, PLANES) {
                tma_copy_bytes(stages.b(stages.ring.slot) + plane * stages.PLANE_BYTES, b,
                               stages.PLANE_BYTES, loaded);
                b += plane_pitch(c);
            }
            if (pixels) {
                const Place tap = phase.k.at(k);
                const int channel = tile.a + phase.k.outer(k) * DEPTH;
                copy_pixels(stages.ring.at(stages.patch), maps.of_phase[blockIdx.y], channel, image,
                            corner, tap, loaded);
            }
            stages.advance();
        }
    }
}

#define TILE(width, warps) \
    KERNEL((warps + STAGING_WARPS) * 32, 1) \
    gemm_##width##x##warps(const TYPE_A* a, const float* b, const float* bias, \
                           const TYPE_RESIDUAL* residual, const char* packed, TYPE_C* result, \
                           PARAMETERS Correlation c, PARAMETERS Maps maps) { \
        open_ring(1, warps); \
        if (warp() < warps) { \
            if (warps > 4) take_registers<spare_registers(warps, 1, 56)>(); \
            multiply_tiles<width, warps, COLUMN_RUN>(c.problem, {a, b, bias, residual, result}, \
                                                     Reader<width>(c)); \
        } else { \
            if (warps > 4) release_registers<56>(); \
            if (warp() == warps) load_stages<width, warps>(c, maps, packed); \
            if (warp() == warps + 1) prefetch_weights<width, warps>(c, packed); \
        } \
    }
TILES

struct Packing {
    Index k[PHASES];
    int first_stages[PHASES];
    Divisor group_columns;
    int columns, packed_columns, b_group, b_column;
    int channels;  // which the last stage of a tap may overhang
};

// A block packs 32 columns of one stage, and a thread one chunk of a column. A warp takes 8 columns
// and 4 chunks, so that it reads whole sectors whichever of the two is contiguous.
constexpr int CHUNKS = B_ROW_BYTES / 16, PER_CHUNK = 16 / sizeof(TYPE_PRODUCT);

KERNEL(32 * CHUNKS) pack(const float* b, char* packed, PARAMETERS Packing p) {
    const int blocks = (p.packed_columns + 31) / 32, stage = blockIdx.x / blocks;
    const int column = blockIdx.x % blocks * 32 + threadIdx.x / (8 * CHUNKS) * 8 + threadIdx.x % 8;
    const int chunk = threadIdx.x / 8 % CHUNKS, first = stage * DEPTH;
    const Index& k = p.k[blockIdx.y];
    int group = column;
    int n = p.group_columns.peel(group);
    if constexpr (COLUMN_RUN > 0) n = column_of_sum<COLUMN_RUN>(n);
    await_earlier_kernels();
    if (first >= k.count || column >= p.packed_columns) return;
    b += k.at(first).other + group * p.b_group;
    const int terms = min(DEPTH, p.channels - k.outer(first) * DEPTH);
    Pack<PER_CHUNK> high, correction;
    EACH(v, PER_CHUNK) {
        const int place = PER_CHUNK * chunk + v;
        const int term = NARROW<TYPE_A> ? place : 4 * chunk_at(place) + word_at(place);
        const int offset = term * k.other_strides[0] + n * p.b_column;
        const float value = load<1>(b + offset, n < p.columns && term < terms)[0];
        high[v] = HALF ? value : high_part(value);
        if constexpr (SPLIT) correction[v] = b_correction(value, high[v]);
    }
    const long long pitch = (long long)p.packed_columns * B_ROW_BYTES;
    packed += (p.first_stages[blockIdx.y] + stage) * PLANES * pitch;
    packed += (long long)(column / 8) * 8 * B_ROW_BYTES + swizzled<B_ROW_BYTES>(column % 8, chunk);
    store((TYPE_PRODUCT*)packed, high);
    if constexpr (SPLIT) store((float*)(packed + pitch), correction);
}

#include "sum_splits.cuh"
