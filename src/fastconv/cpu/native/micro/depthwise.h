/* A row or two of a depthwise convolution's outputs, across channels. Strides count bytes. */
#pragma once

#include "../isa.h"
#include "tile.h"

/* Tap (y, x) of output i reads the input's pixel (y * row_spacing, i * advance + x * spacing), and
 * has its weights at taps + y * tap_row + x * tap_col, padded to whole vectors. */
typedef struct {
    fc_patch input;
    int64_t tap_rows, tap_cols, row_spacing, spacing, advance;
    char *taps;
    int64_t tap_row, tap_col;
    char *output;
    int64_t output_row, output_col, count, channels;
    int64_t rows; /* that may be made together; each has the inputs of the last, one row down */
    fc_epilogue epilogue;
    const char *next_input, *next_output; /* dense rows to prefetch */
    int64_t next_rows, next_phases; /* how many of input; how many pixels to an output */
} fc_depthwise_row;

/* Both return how many rows they took. */
typedef struct {
    int (*correlate)(const fc_depthwise_row *);
    /* Reads `output` as its gradient, and adds to `taps`. */
    int (*add_tap_gradients)(const fc_depthwise_row *);
} fc_depthwise_table;

FC_DECLARE_TABLES(depthwise)
