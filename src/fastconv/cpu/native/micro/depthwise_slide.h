/* Depthwise rows whose whole window, with its weights, stays in registers as it slides.
 *
 * One vector of channels goes along the row at a time, so this suits vectors that are a whole cache
 * line. It also counts on cheap masks. */
#pragma once

#include "../simd/vec.h"

#include "depthwise.h"

enum { SLIDE_SIDE = 3, MOST_LINES = SLIDE_SIDE + 1 };

/* Taps, the step between windows, and how many rows of outputs are made together. */
typedef struct {
    int rows, cols, advance, height;
} slider;

/* The input's lines under the windows. A line of padding stands on a real one, with no lanes. */
typedef struct {
    const char *start[MOST_LINES];
    int lanes[MOST_LINES];
    uint64_t offset, end; /* from the first column that exists */
} reader;

typedef struct {
    const char *input, *output;
} fetcher;

#define FOR_EACH_LINE(...) \
    FC_UNROLL for (int y = 0; y < s.rows + s.height - 1; y++) { __VA_ARGS__; }

#define FOR_EACH_TAP(statement)                                   \
    FC_UNROLL for (int x = 0; x < s.cols; x++) {                  \
        FC_UNROLL for (int y = 0; y < s.rows; y++) { statement; } \
    }

FC_INLINE reader start_reading(const fc_depthwise_row *r, const slider s, int lanes)
{
    const fc_patch *in = &r->input;
    reader from = {.offset = -in->left * in->col, .end = (in->right - in->left) * in->col};
    FOR_EACH_LINE({
        const int64_t row = y * r->row_spacing, exists = within(row, in->top, in->bottom);
        from.start[y] = in->data + (exists ? row : in->top) * in->row + in->left * in->col;
        from.lanes[y] = exists ? lanes : 0;
    })
    return from;
}

FC_INLINE void shift_in(vec window[MOST_LINES][SLIDE_SIDE], reader *from, int64_t step,
                        const slider s)
{
    FC_UNROLL
    for (int x = 1; x < s.cols; x++)
        FOR_EACH_LINE(window[y][x - 1] = window[y][x])
    if (__builtin_expect(from->offset < from->end, 1))
        FOR_EACH_LINE(window[y][s.cols - 1] =
                          vec_load_partial(at(from->start[y], from->offset), from->lanes[y]))
    else
        FOR_EACH_LINE(window[y][s.cols - 1] = vec_zero())
    from->offset += step;
}

/* Each step fetches its share of the next rows, in the order that they lie in memory. */
FC_INLINE void fetch_ahead(fetcher *next, const fc_depthwise_row *r, const slider s)
{
    FC_UNROLL
    for (int x = 0; x < s.advance; x++, next->input += CACHE_LINE) {
        FC_UNROLL
        for (int y = 0; y < s.advance * s.height; y++)
            __builtin_prefetch(next->input + y * r->input.row, 0, 2);
    }
    /* Smaller windows are the phases of a strided layer's input gradient. */
    const int64_t phases = s.cols == SLIDE_SIDE ? 1 : r->next_phases;
    for (int64_t x = 0; x < phases; x++, next->output += CACHE_LINE) {
        FC_UNROLL
        for (int y = 0; y < s.height; y++)
            __builtin_prefetch(next->output + y * r->output_row, 0, 2);
    }
}

FC_INLINE void slide_vector(const fc_depthwise_row *r, const slider s, const int backward,
                            reader from, fetcher *next, int64_t channel, int lanes)
{
#define TAP ((real *)(r->taps + y * r->tap_row + x * r->tap_col) + channel)
    vec taps[SLIDE_SIDE][SLIDE_SIDE], window[MOST_LINES][SLIDE_SIDE] = {0};
    const finisher with = backward ? (finisher){0} : finisher_at(&r->epilogue, channel, lanes);
    char *output = r->output + channel * ITEM;
    FOR_EACH_LINE(from.start[y] += channel * ITEM)
    FOR_EACH_TAP(taps[y][x] = backward ? vec_zero() : vec_load(TAP))
    FC_UNROLL
    for (int x = s.advance; x < s.cols; x++)
        shift_in(window, &from, r->input.col, s);
    for (int64_t offset = 0; offset != r->count * r->output_col; offset += r->output_col) {
        fetch_ahead(next, r, s);
        FC_UNROLL
        for (int x = 0; x < s.advance; x++)
            shift_in(window, &from, r->input.col, s);
        FC_UNROLL
        for (int i = 0; i < s.height; i++) {
            const int64_t place = offset + i * r->output_row;
            if (backward) {
                const vec grad = vec_load_upto(at(output, place), lanes);
                FOR_EACH_TAP(taps[y][x] = vec_fma(window[i + y][x], grad, taps[y][x]))
            } else {
                vec sum = vec_zero();
                FOR_EACH_TAP(sum = vec_fma(window[i + y][x], taps[y][x], sum))
                finish(&with, sum, output, place, lanes);
            }
        }
    }
    if (backward)
        FOR_EACH_TAP(vec_store(TAP, vec_load(TAP) + taps[y][x]))
#undef TAP
}

FC_INLINE void slide(const fc_depthwise_row *row, const slider s, const int backward)
{
    const fc_depthwise_row r = *row;
    fetcher next = {r.input.data, r.output};
    if (r.next_rows)
        next.input = r.next_input + (s.height - 1) * r.input.row;
    if (r.next_phases)
        next.output = r.next_output + (s.height - 1) * r.output_row;
    FOR_EACH_VECTOR(c, n, r.channels,
                    slide_vector(&r, s, backward, start_reading(&r, s, n), &next, c, n));
}
