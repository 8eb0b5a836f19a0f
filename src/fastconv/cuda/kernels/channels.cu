// Batch norm and the other per-channel sums, in either memory order.
//
// x is of TYPE_A, and the incoming gradient of TYPE_B. The result, y or dx, is of TYPE_C, and the
// residual or its gradient of TYPE_RESIDUAL. The backward pass reads y as TYPE_OUTPUT.
#include "images.cuh"

// With GROUPED, the sums of each image's channels go to groups.cu, and statistics are a group's.
#ifndef GROUPED
#define GROUPED 0
#endif
#ifndef TYPE_OUTPUT
#define TYPE_OUTPUT float
#endif

constexpr int V = PACK, THREADS = 512;
// A thread loads this many pixels at a time, or twice as many if it only reads x. That keeps the
// same bytes in flight for either size of value.
constexpr int RUN = NARROW<TYPE_A> ? 8 : 4;

// A block has `lanes` threads across channels, V each, and the rest along their values, which
// the blocks of one grid column share out. Each of `groups` sets of images is summed apart.
struct Walk {
    int channels, count;
    Divisor pixels, lanes, slots, slabs, sharing;
};

struct Walker {
    const Walk& w;
    int lane, slot, group, block_channel, channel;

    DEVICE Walker(const Walk& w) : w(w) {
        lane = slot = threadIdx.x;
        if (CHANNELS_LAST) lane = w.lanes.peel(slot);
        else slot = w.slots.peel(lane);
        group = blockIdx.x;
        block_channel = w.slabs.peel(group) * w.lanes.value * V;
        channel = block_channel + lane * V;
    }

    DEVICE bool active() const { return channel < w.channels && slot < w.slots.value; }

    DEVICE Pack<V> own(const float* values, float otherwise) const {
        auto pack = load<V>(values + channel, values && active());
        if (!values) EACH(v, V) pack[v] = otherwise;
        return pack;
    }

    // What `reduce` will need for the channel that this thread finishes. Loading it before the
    // sweep spares a short kernel a trip to memory at its very end.
    DEVICE float finishing(const float* values, bool wanted = true) const {
        const int mine = block_channel + threadIdx.x;
        wanted &= values && threadIdx.x < w.lanes.value * V && mine < w.channels;
        return load<1>(values + mine, wanted)[0];
    }

    DEVICE Pack<V> statistic(const float* values, float otherwise) const {
        if (!GROUPED) return own(values, otherwise);
        Pack<V> pack = {};
        const int first = group * w.channels + channel;
        if (active()) EACH(v, V) pack[v] = values[w.sharing.divide(first + v)];
        return pack;
    }

    DEVICE int offset(int i) const {
        i += group * w.count;
        if (CHANNELS_LAST) return i * w.channels + channel;
        const int pixel = w.pixels.peel(i);
        return (i * w.channels + channel) * w.pixels.value + pixel;
    }

    // Calls visit(offsets, wanted) for COUNT values at a time, of which the first is wanted. A
    // norm's first pass goes BACKWARD, so that each of its two starts with what the kernel before
    // it left in the L2 cache.
    template <int COUNT, bool BACKWARD, typename Visit>
    DEVICE void sweep(Visit visit) const {
        if (!active()) return;
        const unsigned step = w.slots.value * COUNT;
        ROLLED for (unsigned i = blockIdx.y * step + slot; i < w.count; i += gridDim.y * step) {
            int offsets[COUNT];
            bool wanted[COUNT];
            EACH(u, COUNT) {
                const unsigned at = i + u * w.slots.value;
                wanted[u] = at < w.count;
                offsets[u] = offset(BACKWARD ? w.count - 1 - at : at);
            }
            visit(offsets, wanted);
        }
    }
};

// Two sums for a channel. Only short runs are added in float, so long sums do not drift.
using Sums = Pack<2, double>;

// Adds up `count` rows of `width` sums. Thread i < width gets column i's total.
DEVICE Sums add_rows(const Sums* rows, int count, int width, Sums* spare) {
    const int parts = min(THREADS / width, 16), part = threadIdx.x / width;
    Sums total = {};
    if (part < parts) {
        _Pragma("unroll 8") for (int row = part; row < count; row += parts) {
            const Sums sums = rows[row * width + threadIdx.x % width];
            EACH(i, 2) total[i] += sums[i];
        }
        spare[threadIdx.x] = total;
    }
    __syncthreads();
    if (part == 0) {
        for (int s = 1; s < parts; s++) EACH(i, 2) total[i] += spare[s * width + threadIdx.x][i];
    }
    return total;
}

// Calls finish(channel, sums) once for each channel. Where several blocks share a channel, the
// last to take a ticket adds up their parts, in a fixed order, and resets the counter.
template <typename Finish>
DEVICE void reduce(const Walker& me, const Sums (&mine)[V], Sums* parts, int* tickets,
                   Finish finish) {
    const int width = me.w.lanes.value * V;
    Sums *staged = (Sums*)shared_memory(), *spare = staged + THREADS * V;
    EACH(v, V) staged[me.slot * width + me.lane * V + v] = mine[v];
    __syncthreads();
    Sums total = add_rows(staged, me.w.slots.value, width, spare);
    if (gridDim.y > 1) {
        parts += blockIdx.x * gridDim.y * width;
        if (threadIdx.x < width) {
            parts[blockIdx.y * width + threadIdx.x] = total;
            __threadfence();
        }
        __syncthreads();
        bool last = false;
        if (threadIdx.x == 0) {
            last = atomicInc((unsigned*)tickets + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
            __threadfence();
        }
        if (!__syncthreads_or(last)) return;
        total = add_rows(parts, gridDim.y, width, spare);
    }
    const int channel = me.block_channel + threadIdx.x;
    if (threadIdx.x < width && channel < me.w.channels) finish(channel, total);
}

struct Total {
    Walk walk;
    int divisor, accumulate;
};

KERNEL(THREADS, 2) total(const TYPE_A* x, float* y, Sums* parts, int* tickets, PARAMETERS Total p) {
    const Walker me(p.walk);
    await_earlier_kernels();
    Sums sums[V] = {};
    me.sweep<2 * RUN, false>([&](const int* offsets, const bool* wanted) {
        Pack<V> run = {};  // of equal shares, which cannot overflow
        EACH(u, 2 * RUN) {
            const auto values = load<V>(x + offsets[u], wanted[u]);
            EACH(v, V) run[v] += 0.5f / RUN * values[v];
        }
        EACH(v, V) sums[v][0] += 2.0 * RUN * run[v];
    });
    reduce(me, sums, parts, tickets, [&](int channel, const Sums& all) {
        float& result = y[me.group * p.walk.channels + channel];
        result = all[0] / p.divisor + (p.accumulate ? result : 0);
    });
}

struct Statistics {
    Walk walk;
    float eps, momentum;
};

KERNEL(THREADS, 1)
statistics(const TYPE_A* x, float* mean, float* rstd, float* running_mean, float* running_var,
           Sums* parts, int* tickets, PARAMETERS Statistics p) {
    const Walker me(p.walk);
    await_earlier_kernels();
    const float old_mean = me.finishing(running_mean), old_var = me.finishing(running_var);
    Sums sums[V] = {};
    me.sweep<2 * RUN, true>([&](const int* offsets, const bool* wanted) {
        Loaded<V, TYPE_A> values[2 * RUN];
        int count = 0;
        EACH(u, 2 * RUN) {
            values[u] = load<V>(x + offsets[u], wanted[u]);
            count += wanted[u];
        }
        // A run is measured from its first value, so a large mean costs no digits.
        EACH(v, V) {
            float sum = 0, squares = 0;
            UNROLL for (int u = 1; u < 2 * RUN; u++) {
                const float distance = wanted[u] ? values[u][v] - values[0][v] : 0;
                sum += distance;
                squares += distance * distance;
            }
            if (squares == infinity()) {  // float overflowed, or a value is Inf
                EACH(u, 2 * RUN) {
                    const double value = values[u][v];
                    sums[v][0] += value;
                    sums[v][1] += value * value;
                }
                continue;
            }
            const double origin = values[0][v], whole = count * origin + sum;
            sums[v][0] += whole;
            sums[v][1] += squares + origin * (whole + sum);
        }
    });
    reduce(me, sums, parts, tickets, [&](int c, const Sums& all) {
        if (GROUPED) return store((double*)mean + 2 * (me.group * p.walk.channels + c), all);
        const double count = p.walk.count, average = all[0] / count;
        const double spread = all[1] / count - average * average, var = spread < 0 ? 0 : spread;
        mean[c] = average;
        rstd[c] = rsqrt(var + p.eps);
        const double keep = 1.0 - p.momentum,
                     unbiased = count > 1 ? var * count / (count - 1) : var;
        if (running_mean) running_mean[c] = keep * old_mean + p.momentum * average;
        if (running_var) running_var[c] = keep * old_var + p.momentum * unbiased;
    });
}

// The forward pass's arithmetic, which the backward pass repeats to the bit.
struct Affine {
    Pack<V> mean, scale, bias;

    DEVICE Affine(const Walker& me, const float* means, const Pack<V>& rstd, const float* weights,
                  const float* biases)
        : mean(me.statistic(means, 0)), scale(me.own(weights, 1)), bias(me.own(biases, 0)) {
        EACH(v, V) scale[v] *= rstd[v];
    }

    DEVICE float operator()(float x, int v) const { return fmaf(x - mean[v], scale[v], bias[v]); }
};

struct Normalise {
    Walk walk;
    int from_variance;  // whether `spread` is the variance, or else rstd
    float eps;
    Activation activation;
};

KERNEL(THREADS, 2)
normalise(const TYPE_A* x, const float* mean, const float* spread, const float* weight,
          const float* bias, const TYPE_RESIDUAL* residual, TYPE_C* y, PARAMETERS Normalise p) {
    const Walker me(p.walk);
    await_earlier_kernels();
    auto rstd = me.statistic(spread, 1);
    if (p.from_variance) EACH(v, V) rstd[v] = 1 / sqrtf(rstd[v] + p.eps);
    const Affine affine(me, mean, rstd, weight, bias);
    me.sweep<RUN, false>([&](const int* offsets, const bool* wanted) {
        Loaded<V, TYPE_A> values[RUN];
        Loaded<V, TYPE_RESIDUAL> extra[RUN];
        EACH(u, RUN) values[u] = load<V>(x + offsets[u], wanted[u]);
        EACH(u, RUN) extra[u] = load<V>(residual + offsets[u], residual && wanted[u]);
        EACH(u, RUN) {
            Pack<V> results;
            EACH(v, V) results[v] = p.activation(affine(values[u][v], v) + extra[u][v]);
            if (wanted[u]) store(y + offsets[u], results);
        }
    });
}

struct Backward {
    Walk walk;
    int training, accumulate;
    Activation activation;
};

// A run of x, and of the gradient.
struct Incoming {
    Loaded<V, TYPE_A> x[RUN];
    Loaded<V, TYPE_B> grads[RUN];
    Loaded<V, TYPE_OUTPUT> output[RUN];
    const bool has_output;

    DEVICE Incoming(const TYPE_B* grad, const TYPE_A* xs, const TYPE_OUTPUT* outputs,
                    const int* offsets, const bool* wanted)
        : has_output(outputs) {
        EACH(u, RUN) {
            grads[u] = load<V>(grad + offsets[u], wanted[u]);
            x[u] = load<V>(xs + offsets[u], wanted[u]);
            output[u] = load<V>(outputs + offsets[u], outputs && wanted[u]);
        }
    }

    // The gradient from before the activation.
    DEVICE Pack<V> grad(int u, const Affine& affine, const Activation& activation) const {
        Pack<V> result;
        EACH(v, V) {
            const float at = has_output ? output[u][v] : affine(x[u][v], v);
            result[v] = activation.backward(grads[u][v], at);
        }
        return result;
    }
};

// `terms` gets two rows: what dx loses through the mean, and per unit of x through the variance.
KERNEL(THREADS, 1)
gradient_sums(const TYPE_B* grad, const TYPE_A* x, const float* mean, const float* rstd,
              const float* weight, const float* bias, const TYPE_OUTPUT* output, float* dweight,
              float* dbias, TYPE_RESIDUAL* dresidual, float* terms, Sums* parts, int* tickets,
              PARAMETERS Backward p) {
    const Walker me(p.walk);
    await_earlier_kernels();
    const Affine affine(me, mean, me.statistic(rstd, 1), weight, bias);
    const float scale = me.finishing(rstd, !GROUPED),
                old_dbias = me.finishing(dbias, p.accumulate),
                old_dweight = me.finishing(dweight, p.accumulate);
    Sums sums[V] = {};
    me.sweep<RUN, true>([&](const int* offsets, const bool* wanted) {
        const Incoming in(grad, x, output, offsets, wanted);
        Pack<V> plain = {}, weighted = {};
        EACH(u, RUN) if (wanted[u]) {
            const auto inner = in.grad(u, affine, p.activation);
            if (dresidual) store(dresidual + offsets[u], inner);
            EACH(v, V) {
                plain[v] += inner[v];
                weighted[v] += inner[v] * (in.x[u][v] - affine.mean[v]);
            }
        }
        EACH(v, V) sums[v][0] += plain[v], sums[v][1] += weighted[v];
    });
    reduce(me, sums, parts, tickets, [&](int c, const Sums& all) {
        if (GROUPED) return store((double*)terms + 2 * (me.group * p.walk.channels + c), all);
        const double scaled = all[1] * scale;
        if (dbias) dbias[c] = all[0] + old_dbias;
        if (dweight) dweight[c] = scaled + old_dweight;
        terms[c] = all[0] / p.walk.count;
        terms[p.walk.channels + c] = scaled * scale / p.walk.count;
    });
}

KERNEL(THREADS, 1) input_gradient(const TYPE_B* grad, const TYPE_A* x, const float* mean,
                                  const float* rstd, const float* weight, const float* bias,
                                  const TYPE_OUTPUT* output, const float* terms, TYPE_C* dx,
                                  PARAMETERS Backward p) {
    const Walker me(p.walk);
    await_earlier_kernels();
    const Affine affine(me, mean, me.statistic(rstd, 1), weight, bias);
    const int images = GROUPED ? p.walk.slabs.divide(gridDim.x) : 1;
    const int columns = p.walk.sharing.divide(images * p.walk.channels);
    const auto shift = me.statistic(terms, 0);
    const auto slope = me.statistic(terms ? terms + columns : terms, 0);
    me.sweep<RUN, false>([&](const int* offsets, const bool* wanted) {
        const Incoming in(grad, x, output, offsets, wanted);
        EACH(u, RUN) {
            auto inner = in.grad(u, affine, p.activation);
            EACH(v, V) {
                const float lost = shift[v] + slope[v] * (in.x[u][v] - affine.mean[v]);
                if (GROUPED) inner[v] = inner[v] * affine.scale[v] - lost;
                else inner[v] = (inner[v] - (p.training ? lost : 0)) * affine.scale[v];
            }
            if (wanted[u]) store(dx + offsets[u], inner);
        }
    });
}
