// Stands in for kernels/ptx.cuh and CUDA's built-in functions, as the PTX manual describes them.
#pragma once
#include "threads.h"

#define DEVICE inline
#define KERNEL(...) extern "C" void
#define PARAMETERS const

template <typename T>
T min(T a, T b) { return a < b ? a : b; }
template <typename T>
T max(T a, T b) { return a > b ? a : b; }
#define __expf expf
inline float __fdividef(float a, float b) { return a / b; }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline void sincospif(float x, float* sine, float* cosine) {
    *sine = sin(M_PI * x), *cosine = cos(M_PI * x);
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned __float_as_uint(float x) { return bits_of(x); }

inline char* shared_memory() { return standin::shared; }
inline unsigned shared_address(const char* pointer) { return pointer - standin::shared; }
inline char* shared_pointer(unsigned address) { return standin::shared + address; }
inline void barrier_arrive(int id, int threads) { standin::arrive(id, threads); }
inline void barrier_wait(int id, int threads) {
    standin::pause(standin::arrive(id, threads) ? standin::READY : id);
}
inline void __syncthreads() { barrier_wait(0, standin::count); }
inline void __syncwarp() { standin::pause(standin::AT_WARP_SYNC); }

inline bool __syncthreads_or(bool mine) {
    static bool any;
    any = false;
    __syncthreads();
    any |= mine;
    __syncthreads();
    const bool result = any;
    __syncthreads();
    return result;
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) { return standin::exchange(value)[lane % 32]; }
template <typename T>
T __shfl_xor_sync(unsigned all, T value, int mask) {
    return __shfl_sync(all, value, standin::current ^ mask);
}
inline bool __any_sync(unsigned, bool mine) { return memchr(standin::exchange(mine), 1, 32); }

inline void atomicMax(unsigned* place, unsigned value) { *place = max(*place, value); }
inline unsigned atomicInc(unsigned* counter, unsigned last) {
    const unsigned old = *counter;
    *counter = old >= last ? 0 : old + 1;
    return old;
}

// Here everything happens at once and in order, so these have nothing to do.
inline void __threadfence() {}
inline void await_earlier_kernels() {}
inline void group_begin() {}
inline void group_commit() {}
inline void group_wait() {}
inline void publish_shared() {}
template <int COUNT>
void pin(float (&)[COUNT]) {}
template <int COUNT>
void take_registers() {}
template <int COUNT>
void release_registers() {}

template <int V>
void load_and_prefetch(float* values, const float* address) {
    if ((size_t)address % (4 * V)) abort();
    memcpy(values, address, 4 * V);
}

// Copies land as late as they may, and their targets hold NaN until then.
struct Copy {
    void* target;
    const void* source;
    int bytes;
};
static struct {
    int count;
    Copy list[512];
} started_copies[1024];

template <int BYTES>
void start_copy(void* target, const void* source, bool wanted) {
    auto& mine = started_copies[standin::current];
    if ((size_t)target % BYTES || (size_t)source % BYTES || mine.count == 512) abort();
    memset(target, 0xff, BYTES);
    mine.list[mine.count++] = {target, wanted ? source : nullptr, BYTES};
}

inline void await_copies() {
    for (auto& mine = started_copies[standin::current]; mine.count;) {
        const Copy& copy = mine.list[--mine.count];
        if (copy.source) memcpy(copy.target, copy.source, copy.bytes);
        else memset(copy.target, 0, copy.bytes);
    }
}

inline unsigned round_off(float x, int dropped) {
    const unsigned bits = bits_of(x), half = (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    return (x == x ? bits + half : 0x7fffffff) >> dropped << dropped;
}
inline float round_to_tf32(float x) { return __uint_as_float(round_off(x, 13)); }
inline float max_or_nan(float a, float b) { return a < b || b != b ? b : a; }

template <bool BRAIN>
struct Float16 {
    unsigned short bits;
};
using Bf16 = Float16<true>;
using Fp16 = Float16<false>;

template <typename T>
unsigned round_to_16_bits(float x) {
    if (__is_same(T, Bf16)) return round_off(x, 16) >> 16;
    const unsigned sign = bits_of(x) >> 16 & 0x8000;
    if (x != x) return 0x7fff;
    if (fabsf(x) >= 65520) return sign | 0x7c00;
    if (fabsf(x) < 0x1p-14f) return sign | (unsigned)rintf(fabsf(x) * 0x1p24f);
    return sign | (round_off(fabsf(x), 13) >> 13) - (112 << 10);
}

template <typename T>
float round_pair(float first, float second) {
    return __uint_as_float(round_to_16_bits<T>(first) | round_to_16_bits<T>(second) << 16);
}

template <typename T>
float widen(float pair, int which) {
    const unsigned bits = bits_of(pair) >> 16 * which & 0xffff, size = bits & 0x7fff;
    if (__is_same(T, Bf16)) return __uint_as_float(bits << 16);
    const unsigned moved = bits >> 15 << 31 | size << 13;
    return size >= 0x7c00 ? __uint_as_float(moved | 0x7f800000) : __uint_as_float(moved) * 0x1p112f;
}

template <typename T>
float word_product(float a, float b) {
    if constexpr (sizeof(T) == 2) {
        return widen<T>(a, 0) * widen<T>(b, 0) + widen<T>(a, 1) * widen<T>(b, 1);
    }
    return __uint_as_float(bits_of(a) & ~0x1fffu) * __uint_as_float(bits_of(b) & ~0x1fffu);
}

// Adds this lane's share of a warp's 16x8 words of a, times b_at(k, n), to its sums.
template <typename T, int N, typename B>
void multiply_fragments(float* d, const float* a, B b_at) {
    struct Words {
        float of[4];
    };
    const Words* quad =
        standin::exchange(Words{a[0], a[1], a[2], a[3]}) + standin::current % 32 / 4 * 4;
    for (int i = 0; i < N / 2; i++) {
        const int row = i / 2 % 2, n = i / 4 * 8 + standin::current % 4 * 2 + i % 2;
        float sum = 0;
        for (int k = 0; k < 8; k++)
            sum += word_product<T>(quad[k % 4].of[k / 4 * 2 + row], b_at(k, n));
        d[i] += sum;
    }
}

inline float joined(const char* first, const char* second) {
    return __uint_as_float(*(const unsigned short*)first | *(const unsigned short*)second << 16);
}

inline void load_transposed_matrices(float (&words)[4], const char* row) {
    const char* const* rows = standin::exchange(row) + standin::current % 4 * 2;
    const int column = standin::current % 32 / 4 * 2;
    for (int m = 0; m < 4; m++) words[m] = joined(rows[8 * m] + column, rows[8 * m + 1] + column);
}

inline void load_matrices(float (&words)[4], const char* row) {
    const char* const* rows = standin::exchange(row);
    const int lane = standin::current % 32;
    for (int m = 0; m < 4; m++) words[m] = ((const float*)rows[8 * m + lane / 4])[lane % 4];
}

template <typename T>
void warp_multiply(float* d, const float* a, const float* b) {
    struct Words {
        float of[2];
    } lanes[32];
    memcpy(lanes, standin::exchange(Words{b[0], b[1]}), sizeof lanes);
    multiply_fragments<T, 8>(d, a, [&](int k, int n) { return lanes[4 * n + k % 4].of[k / 4]; });
}

template <int N, typename T, int ROW_BYTES = 128, int BOX_BYTES = 0>
void group_multiply(float (&d)[N / 2], const float* a, const char* b, int step, int keep) {
    if ((b - shared_memory()) % (8 * ROW_BYTES)) abort();
    if (!keep) memset(d, 0, sizeof d);
    const auto at = [&](int offset) {
        const long address = b - shared_memory() + offset;
        return shared_memory() + (address ^ address / 128 % (ROW_BYTES / 16) * 16);
    };
    multiply_fragments<T, N>(d, a, [&](int k, int n) {
        if (!BOX_BYTES) return *(const float*)at(ROW_BYTES * n + 32 * step + 4 * k);
        const int column = 2 * n / ROW_BYTES * BOX_BYTES + 2 * n % ROW_BYTES;
        const int first = column + (16 * step + 2 * k) * ROW_BYTES;
        return joined(at(first), at(first + ROW_BYTES));
    });
}

struct Mbarrier {
    int bytes;
    unsigned count : 12, pending : 12, parity : 1;

    void count_off(int threads, int landed) {
        pending -= threads, bytes -= landed;
        if (pending || bytes) return;
        pending = count, parity ^= 1;
        standin::wake(standin::AT_MBARRIER);
    }
};

inline void mbarrier_init(Mbarrier* barrier, int count) { *barrier = {0, count, count, 0}; }
inline void mbarrier_arrive(Mbarrier* barrier) { barrier->count_off(1, 0); }
inline void mbarrier_expect(Mbarrier* barrier, int bytes) { barrier->count_off(1, -bytes); }
inline void mbarrier_wait(Mbarrier* barrier, int parity) {
    while (barrier->parity == parity) standin::pause(standin::AT_MBARRIER);
}

// The target is NaN from the start of a copy until it lands.
template <typename Action>
void start_copy(char* target, int bytes, Mbarrier* barrier, Action copy) {
    memset(target, 0xff, bytes);
    standin::queue_copy([=]() mutable { copy(), barrier->count_off(0, bytes); });
}

inline void tma_copy_bytes(char* target, const char* source, int bytes, Mbarrier* barrier) {
    if (((size_t)target | (size_t)source | bytes) % 16) abort();
    start_copy(target, bytes, barrier, [=] { memcpy(target, source, bytes); });
}

// It counts channels in 32-bit words, of `per_word` values each.
struct TensorMap {
    const float* images;
    int channels, size[3], count, lower[3], upper[3], step[3], pixels, row_bytes, per_word;
    int rank, unused[12];
};

inline void prefetch_map(const TensorMap&) {}
inline void prefetch_to_l2(const volatile char* source, int bytes) {
    if (((size_t)source | bytes) % 16) abort();
    source[0] + source[bytes - 1];  // which faults if either is out of bounds
}

inline void tma_copy_tile(char* target, const TensorMap& map, int column, int row,
                          Mbarrier* barrier) {
    if ((target - shared_memory()) % 1024 || column % 4) abort();
    start_copy(target, 128 * map.pixels, barrier, [=] {
        for (int byte = 0; byte < 128 * map.pixels; byte += 4) {
            const int i = row + byte / 128, j = column + byte % 128 / 4;
            const bool inside = i < map.count && j < map.channels;
            const float value = inside ? map.images[i * map.channels + j] : 0;
            *(float*)(target + (byte ^ byte / 128 % 8 * 16)) = round_to_tf32(value);
        }
    });
}

inline void gather_pixels(char* target, const TensorMap& map, int channel, int x, int y, int z,
                          int image, int dx, int dy, int dz, Mbarrier* barrier) {
    const int back = map.size[2] + map.upper[2];
    if (z < map.lower[2] || z >= back) abort();
    const int right = map.size[0] + map.upper[0], bottom = map.size[1] + map.upper[1];
    if (x < map.lower[0] || x >= right || y < map.lower[1] || y >= bottom) abort();
    if ((target - shared_memory()) % 1024) abort();
    if (channel % (4 * map.per_word)) abort();
    channel /= map.per_word;
    start_copy(target, map.row_bytes * map.pixels, barrier, [=]() mutable {
        for (int i = 0; i < map.pixels; i++) {
            const unsigned u = x + dx, v = y + dy, w = z + dz;
            const bool inside =
                u < map.size[0] && v < map.size[1] && w < map.size[2] && image < map.count;
            const long pixel = ((image * map.size[2] + w) * map.size[1] + v) * map.size[0] + u;
            const long first = pixel * map.channels + channel;
            for (int c = 0; c < map.row_bytes / 4; c++) {
                const int byte = map.row_bytes * i + 4 * c;
                *(float*)(target + (byte ^ byte / 128 % (map.row_bytes / 16) * 16)) =
                    inside && channel + c < map.channels ? map.images[first + c] : 0;
            }
            if ((x += map.step[0]) < right) continue;
            x = map.lower[0];
            if ((y += map.step[1]) < bottom) continue;
            y = map.lower[1];
            if ((z += map.step[2]) >= back) z = map.lower[2], image++;
        }
    });
}

inline void tma_copy_im2col(char* target, const TensorMap& map, int channel, int x, int y,
                            int image, unsigned short dx, unsigned short dy, Mbarrier* barrier) {
    if (map.rank != 4 || dx > 255 || dy > 255) abort();
    gather_pixels(target, map, channel, x, y, 0, image, dx, dy, 0, barrier);
}

inline void tma_copy_im2col(char* target, const TensorMap& map, int channel, int x, int y, int z,
                            int image, unsigned short dx, unsigned short dy, unsigned short dz,
                            Mbarrier* barrier) {
    if (map.rank != 5 || dx > 31 || dy > 31 || dz > 31) abort();
    gather_pixels(target, map, channel, x, y, z, image, dx, dy, dz, barrier);
}
