// What the two products on Hopper's copy engine share: a ring of slots in shared memory, which the
// last four warps of a block fill and the others multiply.
#pragma once
#include "gemm_engine.cuh"
#include "gemm_writer.cuh"

constexpr int MOST_SLOTS = 16, ROW_BYTES = 128;

// Shared memory holds the gates, then the writer's slabs, then the slots.
constexpr int GATES_BYTES = 1024;

template <int WIDTH>
DEVICE float* my_slab() {
    return (float*)(shared_memory() + GATES_BYTES) + warp() * 16 * Writer<WIDTH>::PITCH;
}

// A slot is LOADED by the copy engine, READY once it has been rearranged, and then EMPTY.
enum { LOADED, READY, EMPTY };

// A stage can be so short that working out its addresses is felt, so `base` stays in a register.
struct Ring {
    const unsigned base;
    const int slots;
    int slot = 0, round = 0;

    DEVICE Ring(int slots)
        : base(uniform(shared_address(shared_memory()))), slots(uniform(slots)) {}

    DEVICE char* at(int offset) const { return shared_pointer(base + offset); }
    DEVICE Gate* gate(int state) const { return (Gate*)at(8 * (state * MOST_SLOTS + slot)); }

    DEVICE void turn() {
        if (++slot == slots) slot = 0, round ^= 1;
    }

    // A fresh gate counts as having opened in the round before the first.
    DEVICE void await(int state) const { gate_wait(gate(state), round ^ (state == EMPTY)); }

    // Every lane arrives, since racecheck does not follow one lane that speaks for its warp.
    DEVICE void signal(int state) const { gate_arrive(gate(state)); }
};

DEVICE void open_ring(int ready_warps, int empty_warps) {
    Ring ring(MOST_SLOTS);
    ring.slot = threadIdx.x;
    if (ring.slot < MOST_SLOTS) {
        gate_init(ring.gate(LOADED), 1);
        gate_init(ring.gate(READY), 32 * ready_warps);
        gate_init(ring.gate(EMPTY), 32 * empty_warps);
        publish_shared();
    }
    __syncthreads();
}

// Runs a block's tiles. `reader` fetches a's fragments of one stage while the last one multiplies.
template <int WIDTH, int WARPS, typename Reader>
DEVICE void multiply_tiles(const Problem& p, const Operands& o, Reader reader) {
    Engine<WIDTH> engine;
    Ring ring = reader.ring;
    await_earlier_kernels();
    for (int number = blockIdx.x; number < p.phase().tiles; number += gridDim.x) {
        const Tile tile = p.tile(number, WARPS * 16, WIDTH);
        int left = tile.k_end - tile.k;
        engine.clear();
        reader.open(tile);
        if (left > 0) reader.fetch();
        ROLLED while (left > 0) {
            engine.take(reader.values);
            engine.start(reader.b(ring.slot));
            if ((left -= 8 * STEPS) > 0) reader.fetch();
            engine.wait();
            ring.signal(EMPTY);
            ring.turn();
            engine.add_up();
        }
        Writer<WIDTH>::write(p, o, tile, engine.sums, my_slab<WIDTH>());
    }
}
