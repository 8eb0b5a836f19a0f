// Every line of inline PTX, each behind a function that says what it does.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define PARAMETERS const __grid_constant__

DEVICE char* shared_memory() {
    extern __shared__ __align__(1024) char bytes[];
    return bytes;
}

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE char* shared_pointer(unsigned address) { return (char*)__cvta_shared_to_generic(address); }

// From Hopper on, a kernel starts while the one before it drains, so each calls this before it
// touches memory. Pointers are never __restrict__, which would let loads move above the wait.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Rounds to nearest; the tensor cores would truncate.
DEVICE float round_to_tf32(float x) {
    unsigned bits;
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
    return __uint_as_float(bits);
}

DEVICE float max_or_nan(float a, float b) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
}

template <bool BRAIN>
struct Float16 {
    unsigned short bits;
};
using Bf16 = Float16<true>;
using Fp16 = Float16<false>;

template <typename T>
constexpr bool IS_BF16 = false;
template <>
constexpr bool IS_BF16<Bf16> = true;

// Two 16-bit values in the bits of one float. What is too large becomes Inf.
template <typename T>
DEVICE float round_pair(float first, float second) {
    unsigned bits;
    if constexpr (IS_BF16<T>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    }
    return __uint_as_float(bits);
}

template <typename T>
DEVICE float widen(float pair, int which) {
    const unsigned bits = __float_as_uint(pair);
    if constexpr (IS_BF16<T>) return __uint_as_float(which ? bits & 0xffff0000 : bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(bits >> 16 * which)));
    return value;
}

#define BITS4(a) \
    "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), \
        "r"(__float_as_uint(a[3]))
#define SUMS4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS8(d, i) SUMS4(d, i), SUMS4(d, i + 4)
#define SUMS16(d, i) SUMS8(d, i), SUMS8(d, i + 8)
#define SUMS32(d, i) SUMS16(d, i), SUMS16(d, i + 16)
#define SUMS64(d, i) SUMS32(d, i), SUMS32(d, i + 32)
#define SUMS96(d, i) SUMS64(d, i), SUMS32(d, i + 64)

// Lane l names row l % 8 of 8x4 matrix l / 8, and gets word l % 4 of row l / 4 of each matrix.
DEVICE void load_matrices(float (&words)[4], const char* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=f"(words[0]), "=f"(words[1]), "=f"(words[2]), "=f"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same for 8x8 matrices of 16-bit values, each of which is transposed.
DEVICE void load_transposed_matrices(float (&words)[4], const char* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=f"(words[0]), "=f"(words[1]), "=f"(words[2]), "=f"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// d (16x8) += a (16x8 words) * b (8x8 words), where a word is one TF32 value or two of 16 bits.
template <typename T>
DEVICE void warp_multiply(float* d, const float* a, const float* b) {
#define MMA(shape) \
    asm("mma.sync.aligned." shape ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
        "{%0, %1, %2, %3};" \
        : SUMS4(d, 0) \
        : BITS4(a), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])))
    if constexpr (IS_BF16<T>) MMA("m16n8k16.row.col.f32.bf16.bf16");
    else if constexpr (sizeof(T) == 2) MMA("m16n8k16.row.col.f32.f16.f16");
    else MMA("m16n8k8.row.col.f32.tf32.tf32");
}

#define NAMES4 "%0, %1, %2, %3"
#define NAMES8 NAMES4 ", %4, %5, %6, %7"
#define NAMES16 NAMES8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES32 \
    NAMES16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES64 \
    NAMES32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
            ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES96 \
    NAMES64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
            ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

// Four warps start d (64xN) = a (64x8 words) * b (8xN words) + (keep ? d : 0), where b is the
// `step`-th such matrix in swizzled rows of ROW_BYTES. A row holds one column's terms (K-major).
// With BOX_BYTES it holds one term's columns (N-major), and further columns are that far on.
template <int N, typename T, int ROW_BYTES = 128, int BOX_BYTES = 0>
DEVICE void group_multiply(float (&d)[N / 2], const float* a, const char* b, int step, int keep) {
    constexpr unsigned long long SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
    constexpr unsigned long long EIGHT_ROWS = 8 * ROW_BYTES / 16;
    constexpr unsigned LEADING = BOX_BYTES ? BOX_BYTES / 16 : 1;
    const unsigned start = (shared_address(b) >> 4) + (BOX_BYTES ? ROW_BYTES : 2) * step;
    const unsigned long long descriptor = SWIZZLE << 62 | EIGHT_ROWS << 32 | (LEADING << 16) + start;
#define WGMMA_AS(shape, sums, inputs, flag, tail) \
    asm volatile("{.reg .pred keep; setp.ne.b32 keep, " flag ", 0; " \
                 "wgmma.mma_async.sync.aligned." shape " {" NAMES##sums "}, " inputs \
                 ", keep, 1, 1" tail ";}" \
                 : SUMS##sums(d, 0) \
                 : BITS4(a), "l"(descriptor), "r"(keep), "n"(BOX_BYTES ? 1 : 0))
#define WGMMA(n, sums, inputs, flag, n_major) \
    if constexpr (N == n && IS_BF16<T>) \
        WGMMA_AS("m64n" #n "k16.f32.bf16.bf16", sums, inputs, flag, ", " n_major); \
    else if constexpr (N == n && sizeof(T) == 2) \
        WGMMA_AS("m64n" #n "k16.f32.f16.f16", sums, inputs, flag, ", " n_major); \
    else if constexpr (N == n) WGMMA_AS("m64n" #n "k8.f32.tf32.tf32", sums, inputs, flag, "")
    WGMMA(8, 4, "{%4, %5, %6, %7}, %8", "%9", "%10");
    WGMMA(16, 8, "{%8, %9, %10, %11}, %12", "%13", "%14");
    WGMMA(32, 16, "{%16, %17, %18, %19}, %20", "%21", "%22");
    WGMMA(64, 32, "{%32, %33, %34, %35}, %36", "%37", "%38");
    WGMMA(128, 64, "{%64, %65, %66, %67}, %68", "%69", "%70");
    WGMMA(192, 96, "{%96, %97, %98, %99}, %100", "%101", "%102");
}

// Keeps the compiler from moving a use of these registers across this point.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
}

DEVICE void group_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void group_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void group_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Makes this thread's stores to shared memory visible to group_multiply.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A block's 16 barriers. One opens when `threads` have come, whether they wait or only arrive.
DEVICE void barrier_wait(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Four warps change the number of registers that each of their threads has.
template <int COUNT>
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Loads V floats, and has the L2 cache fetch the 256 bytes around them.
template <int V>
DEVICE void load_and_prefetch(float* v, const float* address) {
#if __CUDA_ARCH__ >= 800
#define LOAD "ld.global.L2::256B"
#else
#define LOAD "ld.global"
#endif
    if constexpr (V == 4) {
        asm volatile(LOAD ".v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
                     : "l"(address));
    } else if constexpr (V == 2) {
        asm volatile(LOAD ".v2.f32 {%0, %1}, [%2];" : "=f"(v[0]), "=f"(v[1]) : "l"(address));
    } else {
        asm volatile(LOAD ".f32 %0, [%1];" : "=f"(v[0]) : "l"(address));
    }
}

// Starts to copy 4 or 16 bytes to shared memory, or zeros unless `wanted`.
template <int BYTES>
DEVICE void start_copy(void* target, const void* source, bool wanted) {
#define COPY(cache) \
    asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" \
                 : \
                 : "r"(shared_address(target)), "l"(source), "n"(BYTES), "r"(wanted ? BYTES : 0) \
                 : "memory")
    if constexpr (BYTES == 16) COPY("cg");
    else COPY("ca");
}
// Waits for those that this thread has started.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// An mbarrier lives in shared memory. It opens once `count` threads have arrived and the bytes that
// they told it to expect have landed, and then starts its next round.
using Mbarrier = unsigned long long;

DEVICE void mbarrier_init(Mbarrier* barrier, int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(shared_address(barrier)), "r"(count)
                 : "memory");
}
DEVICE void mbarrier_arrive(Mbarrier* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}
// Also arrives.
DEVICE void mbarrier_expect(Mbarrier* barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}
// Waits for the end of the latest round of this parity.
DEVICE void mbarrier_wait(Mbarrier* barrier, int parity) {
    asm volatile("{.reg .pred open; again: "
                 "mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; @!open bra again;}"
                 :
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
}

// Hopper's TMA fills shared memory, and counts the bytes off at a barrier.
DEVICE void tma_copy_bytes(char* target, const char* source, int bytes, Mbarrier* barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(target)), "l"(source), "r"(bytes),
                   "r"(shared_address(barrier))
                 : "memory");
}

// The driver's encoding of an Im2colMap or a TiledMap of ../planning/steps.py.
struct alignas(64) TensorMap {
    char opaque[128];
};

// These two only warm caches, so they may come before await_earlier_kernels.
DEVICE void prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
DEVICE void prefetch_to_l2(const char* source, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// Copies a TiledMap's rows from `row` on, each from `column` on to one swizzled row.
DEVICE void tma_copy_tile(char* target, const TensorMap& map, int column, int row,
                          Mbarrier* barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.tile."
                 "mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 :
                 : "r"(shared_address(target)), "l"(&map), "r"(column), "r"(row),
                   "r"(shared_address(barrier))
                 : "memory");
}

// Walks the map's grid from (x, y) in `image`, and copies channels of the pixel that lies
// (dx, dy) from each point to one swizzled row. What is outside the images is zero.
DEVICE void tma_copy_im2col(char* target, const TensorMap& map, int channel, int x, int y,
                            int image, unsigned short dx, unsigned short dy, Mbarrier* barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col."
                 "mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                 :
                 : "r"(shared_address(target)), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(image),
                   "r"(shared_address(barrier)), "h"(dx), "h"(dy)
                 : "memory");
}

// The same in volumes.
DEVICE void tma_copy_im2col(char* target, const TensorMap& map, int channel, int x, int y, int z,
                            int image, unsigned short dx, unsigned short dy, unsigned short dz,
                            Mbarrier* barrier) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col."
                 "mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7], "
                 "{%8, %9, %10};"
                 :
                 : "r"(shared_address(target)), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(z),
                   "r"(image), "r"(shared_address(barrier)), "h"(dx), "h"(dy), "h"(dz)
                 : "memory");
}
