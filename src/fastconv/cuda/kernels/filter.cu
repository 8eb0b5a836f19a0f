// A 2-D filter as a direct sum, on ELEMENT values. No chain of additions in that type is longer
// than PATCH * PATCH terms, and no tap is made up, so NaN and Inf stay in their windows.
//
// With ESTIMATED, results are first estimated by float64 transforms, and only those whose
// estimates cannot be trusted are summed.
#include "common.cuh"

using T = ELEMENT;
enum { FILL, WRAP, SYMMETRIC };

constexpr int PATCH = 16;              // the side of the piece of kernel that is staged at once
constexpr int RUN = 64 / sizeof(T);    // a thread's outputs, down one column
constexpr int TILE_COLS = 64, TILE_ROWS = 4 * RUN, PITCH = TILE_COLS + PATCH;

struct Axis {
    int size, out, kernel, before;
    Divisor tiles;

    // The input that stands at place i, or -1 for the fill value.
    DEVICE int source(int i, int boundary) const {
        if (within(i, size)) return i;
        if (boundary == FILL) return -1;
        const long long period = boundary == WRAP ? size : 2ll * size;
        const long long place = (i % period + period) % period;
        return place < size ? place : period - 1 - place;
    }
};

struct Filter {
    double fill;
    double doubt;  // times the peaks of x and the kernel: the least term that dwarfs an FFT's error
    Axis rows, cols;
    int flip, boundary, count, batch;
    Divisor plane_rows, plane_cols;  // of the transforms

    DEVICE T pixel(const T* line, int row, int col) const {
        return row >= 0 && col >= 0 ? line[(long long)row * cols.size + col] : (T)fill;
    }

    DEVICE T tap(const T* kernel, int u, int v) const {
        const int i = u * cols.kernel + v;
        return kernel[flip ? rows.kernel * cols.kernel - 1 - i : i];
    }
};

struct Estimates {
    const double* planes;
    const float* peaks;

    // Sets a result from its estimate, and returns whether that is as good as a direct sum.
    DEVICE bool give(const Filter& p, const T* x, const T* kernel, int image, int row, int col,
                     T& y) const {
        const int place = (image * p.plane_rows.value + row) * p.plane_cols.value + col;
        const double estimate = planes[place];
        const double needed = p.doubt ? p.doubt * peaks[0] * peaks[1] : 0;
        y = estimate;
        if (fabs(estimate) >= needed) return fabs(estimate) < infinity();
        if (estimate != estimate) return false;
        // The terms may only have cancelled, so look for a large one near the kernel's middle.
        const int u = p.rows.kernel / 2, first = max(p.cols.kernel / 2 - 32, 0);
        const int line = p.rows.source(row + u - p.rows.before, p.boundary);
        ROLLED for (int v = first; v < min(first + 64, p.cols.kernel); v++) {
            const T pixel = p.pixel(x, line, p.cols.source(col + v - p.cols.before, p.boundary));
            if (fabs((double)pixel * p.tap(kernel, u, v)) > needed) return true;
        }
        return false;
    }
};

// Lays each extended image, and then the kernel, in a plane of its own, and finds both peaks.
KERNEL(256) spread(const T* x, const T* kernel, double* planes, unsigned* peaks,
                   PARAMETERS Filter p) {
    // A block keeps to one plane, so that it has one peak to raise.
    const int image = blockIdx.y, area = p.plane_rows.value * p.plane_cols.value;
    x += (long long)image * p.rows.size * p.cols.size;
    unsigned peak = 0;  // the bits of a magnitude, which order as it does, with NaN the highest
    await_earlier_kernels();
    EACH(i, 8) {
        const int place = (blockIdx.x * 8 + i) * 256 + threadIdx.x;
        int row = place;
        const int col = p.plane_cols.peel(row);
        T value = 0;
        if (image == p.batch) {
            if (row < p.rows.kernel && col < p.cols.kernel) value = p.tap(kernel, row, col);
        } else if (row < p.rows.out + p.rows.kernel - 1 && col < p.cols.out + p.cols.kernel - 1) {
            value = p.pixel(x, p.rows.source(row - p.rows.before, p.boundary),
                            p.cols.source(col - p.cols.before, p.boundary));
        }
        if (place < area) planes[image * area + place] = value;
        peak = max(peak, __float_as_uint(value) & 0x7fffffff);
    }
    for (int d = 16; d; d /= 2) peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, d));
    peaks += image == p.batch;
    if (threadIdx.x % 32 == 0 && peak > *(volatile unsigned*)peaks) atomicMax(peaks, peak);
}

// Multiplies each image's spectrum by the conjugate of the kernel's, which comes last.
KERNEL(256) correlate_spectra(const Pack<2, double>* all, Pack<2, double>* spectra,
                              PARAMETERS Filter p) {
    const int bins = p.plane_rows.value * (p.plane_cols.value / 2 + 1);
    const int bin = blockIdx.x * 256 + threadIdx.x;
    const double scale = 1.0 / (p.plane_rows.value * p.plane_cols.value);
    await_earlier_kernels();
    if (bin >= bins) return;
    const auto z = all[blockIdx.y * bins + bin], k = all[p.batch * bins + bin];
    spectra[blockIdx.y * bins + bin] = {(z[0] * k[0] + z[1] * k[1]) * scale,
                                        (z[1] * k[0] - z[0] * k[1]) * scale};
}

// Slides `cols` kernel columns of HEIGHT taps down the thread's column of the staged image.
template <int HEIGHT>
DEVICE void slide(T (&sums)[RUN], const T* image, const T* taps, int height, int cols) {
    if constexpr (HEIGHT > 1) {
        if (height < HEIGHT) return slide<HEIGHT - 1>(sums, image, taps, height, cols);
    }
    constexpr int V = 16 / sizeof(T);
    ROLLED for (int v = 0; v < cols; v++) {
        Pack<V, T> column[(HEIGHT + V - 1) / V];
        EACH(u, (HEIGHT + V - 1) / V) column[u] = load<V>(taps + v * PATCH + u * V);
        EACH(i, RUN + HEIGHT - 1) {
            const T value = image[i * PITCH + v];
            EACH(u, HEIGHT)
                if (i - u >= 0 && i - u < RUN) sums[i - u] += column[u / V][u % V] * value;
        }
    }
}

KERNEL(256, 2) filter_tiles(const T* x, const T* kernel, const double* planes, const float* peaks,
                            T* y, PARAMETERS Filter p) {
    int image = blockIdx.x;
    const int left = p.cols.tiles.peel(image) * TILE_COLS,
              top = p.rows.tiles.peel(image) * TILE_ROWS;
    x += (long long)image * p.rows.size * p.cols.size;
    T *taps = (T*)shared_memory(), *staged = taps + PATCH * PATCH;
    const int col = threadIdx.x % TILE_COLS, row = threadIdx.x / TILE_COLS * RUN;
    const auto result = [&](int i) -> T& {
        return y[((long long)image * p.rows.out + top + row + i) * p.cols.out + left + col];
    };
    const auto exists = [&](int i) {
        return top + row + i < p.rows.out && left + col < p.cols.out;
    };
    await_earlier_kernels();
    if constexpr (ESTIMATED) {
        const Estimates estimates{planes, peaks};
        bool trusted = true;
        _Pragma("unroll 4") for (int i = 0; i < RUN && exists(i); i++) {
            trusted &= estimates.give(p, x, kernel, image, top + row + i, left + col, result(i));
        }
        if (!__syncthreads_or(!trusted)) return;
    }

    double totals[RUN] = {};
    for (int u = 0; u < p.rows.kernel; u += PATCH) {
        for (int v = 0; v < p.cols.kernel; v += PATCH) {
            const int height = min(p.rows.kernel - u, PATCH), width = min(p.cols.kernel - v, PATCH);
            const int tap_row = threadIdx.x % PATCH, tap_col = threadIdx.x / PATCH;
            const bool has_tap = tap_row < height && tap_col < width;
            const T tap = has_tap ? p.tap(kernel, u + tap_row, v + tap_col) : 0;

            // Three rows of threads stage the image, each keeping to one column.
            constexpr int ROUNDS = (TILE_ROWS + PATCH + 1) / 3;
            const int j = threadIdx.x % PITCH, first = threadIdx.x / PITCH;
            const int rows = first < 3 && j < TILE_COLS + width - 1 ? TILE_ROWS + height - 1 : 0;
            const int source_col = p.cols.source(left + v + j - p.cols.before, p.boundary);
            const int start = top + u - p.rows.before;
            if (start >= 0 && start + rows <= p.rows.size) {
                T values[ROUNDS];
                EACH(r, ROUNDS)
                    if (first + 3 * r < rows)
                        values[r] = p.pixel(x, start + first + 3 * r, source_col);
                EACH(r, ROUNDS)
                    if (first + 3 * r < rows) staged[(first + 3 * r) * PITCH + j] = values[r];
            } else {
                _Pragma("unroll 4") for (int i = first; i < rows; i += 3) {
                    staged[i * PITCH + j] =
                        p.pixel(x, p.rows.source(start + i, p.boundary), source_col);
                }
            }
            taps[threadIdx.x] = tap;
            __syncthreads();
            T sums[RUN] = {};
            slide<PATCH>(sums, staged + row * PITCH + col, taps, height, width);
            EACH(i, RUN) totals[i] += sums[i];
            __syncthreads();
        }
    }
    EACH(i, RUN) if (exists(i)) result(i) = totals[i];
}

// One output a thread, for results too thin to fill a tile. `tiles` then counts pixels.
KERNEL(256) filter_pixels(const T* x, const T* kernel, const double* planes, const float* peaks,
                          T* y, PARAMETERS Filter p) {
    const int number = blockIdx.x * 256 + threadIdx.x;
    int image = number;
    const int j = p.cols.tiles.peel(image), i = p.rows.tiles.peel(image);
    const int left = j - p.cols.before, top = i - p.rows.before;
    await_earlier_kernels();
    if (number >= p.count) return;
    x += (long long)image * p.rows.size * p.cols.size;
    if (ESTIMATED && Estimates{planes, peaks}.give(p, x, kernel, image, i, j, y[number])) return;
    double total = 0;
    for (int u = 0; u < p.rows.kernel; u++) {
        const int row = p.rows.source(top + u, p.boundary);
        for (int first = 0; first < p.cols.kernel; first += PATCH * PATCH) {
            T sum = 0;
            for (int v = first; v < min(p.cols.kernel, first + PATCH * PATCH); v++) {
                sum += p.tap(kernel, u, v) * p.pixel(x, row, p.cols.source(left + v, p.boundary));
            }
            total += sum;
        }
    }
    y[number] = total;
}
