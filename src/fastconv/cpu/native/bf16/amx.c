/* The product on AMX. Tiles 0 to 3 hold a 2 x 2 block of sums, 4 and 5 hold a, and 6 and 7 b. */
#include "../simd/vec.h"

#include "../micro/gemm_cursor.h"
#include "bf16.h"

enum { TILE_ROWS = FC_SPARE_ROWS + 1, TILE_PAIRS = 16, LINES_PER_STEP = 8 };
enum { BLOCK_ROWS = 2 * TILE_ROWS, BLOCK_COLUMNS = 2 * VEC_LANES };

/* GCC's intrinsics do not say which memory LDTILECFG and TILELOADD read. */
#define PUBLISH(address) __asm__ volatile("" : : "r"(address) : "memory")

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_config;

static void configure_tiles(int pairs)
{
    tile_config config = {.palette = 1};
    for (int tile = 0; tile < 8; tile++) {
        config.row_bytes[tile] = tile == 4 || tile == 5 ? pairs * FC_PAIR_BYTES : VEC_BYTES;
        config.rows[tile] = tile >= 6 ? pairs : TILE_ROWS;
    }
    PUBLISH(&config);
    _tile_loadconfig(&config);
    PUBLISH(&config);
}

/* A tile's rows are evenly spaced, and a box's pixels are not: padding lies between its rows. So a
 * tile also takes whatever lies between, and the sums of those rows are dropped. Returns a bit for
 * each of the tile's rows that is kept. */
FC_INLINE uint32_t take_rows(const fc_gemm *g, cursor *place, int64_t row_pitch)
{
    const int64_t *rows = g->a_rows + place->row, left = g->rows - place->row;
    if (left >= TILE_ROWS) {
        const __m512i steps = _mm512_set_epi64(7, 6, 5, 4, 3, 2, 1, 0) * row_pitch + rows[0];
        const __mmask8 even =
            _mm512_cmpeq_epi64_mask(_mm512_loadu_si512(rows), steps) &
            _mm512_cmpeq_epi64_mask(_mm512_loadu_si512(rows + 8), steps + 8 * row_pitch);
        if (even == 0xFF) {
            place->row += TILE_ROWS;
            return 0xFFFF;
        }
    }
    uint32_t kept = 0;
    int64_t count = 0;
    for (int i = 0; i < TILE_ROWS && count < left; i++)
        if (rows[count] == rows[0] + i * row_pitch) {
            kept |= 1u << i;
            count++;
        }
    place->row += count;
    return kept;
}

/* The rows of two tiles of a. */
typedef struct {
    const char *upper, *lower;
    const int64_t *c_rows;
    uint32_t kept;
} band;

FC_INLINE band next_band(const fc_gemm *g, cursor *place, int64_t row_pitch)
{
    band rows = {.upper = g->a + g->a_rows[place->row], .c_rows = g->c_rows + place->row};
    rows.kept = take_rows(g, place, row_pitch);
    if (place->row < g->rows) {
        rows.lower = g->a + g->a_rows[place->row];
        rows.kept |= take_rows(g, place, row_pitch) << TILE_ROWS;
    }
    return rows;
}

/* A block's sums have left the tiles, and get their epilogue while the next block multiplies. */
typedef struct {
    uint32_t rows; /* a bit for each that is left */
    const int64_t *c_rows;
    char *c;
    const char *addend;
    __mmask16 lanes[2];
    vec bias[2], low, high;
} unfinished;

FC_INLINE unfinished unfinished_at(const fc_gemm *g, const band *rows, int64_t column)
{
    const fc_epilogue *epilogue = &g->epilogue;
    const int64_t left = g->columns - column, offset = column * ITEM;
    const uint32_t lanes = left >= BLOCK_COLUMNS ? UINT32_MAX : (1u << left) - 1;
    unfinished block = {
        .rows = rows->kept,
        .c_rows = rows->c_rows,
        .c = g->c + offset,
        .addend = epilogue->addend ? epilogue->addend + offset : NULL,
        .lanes = {lanes, lanes >> VEC_LANES},
        .low = vec_splat(epilogue->low),
        .high = vec_splat(epilogue->high),
    };
    FC_UNROLL
    for (int j = 0; j < 2; j++)
        if (epilogue->bias)
            block.bias[j] =
                _mm512_maskz_loadu_ps(block.lanes[j], at(epilogue->bias, offset + j * VEC_BYTES));
    return block;
}

FC_INLINE void finish_rows(unfinished *block, const vec (*sums)[2], int most)
{
    for (; most && block->rows; most--, block->rows &= block->rows - 1) {
        const vec *row = sums[__builtin_ctz(block->rows)];
        const int64_t start = *block->c_rows++;
        FC_UNROLL
        for (int j = 0; j < 2; j++) {
            const int64_t offset = start + j * VEC_BYTES;
            vec sum = row[j] + block->bias[j];
            if (block->addend)
                sum += _mm512_maskz_loadu_ps(block->lanes[j], block->addend + offset);
            _mm512_mask_storeu_ps(block->c + offset, block->lanes[j],
                                  vec_min(block->high, vec_max(block->low, sum)));
        }
    }
}

FC_INLINE void prefetch_some(fc_fetch *wanted)
{
    for (int i = 0; i < LINES_PER_STEP && wanted->step && wanted->line <= wanted->last; i++) {
        __builtin_prefetch(wanted->line, 0, 2);
        wanted->line += wanted->step;
    }
}

/* Each step also finishes its `share` of the last block's rows. */
FC_INLINE void multiply_block(const fc_gemm *g, cursor *place, const band *rows, int64_t row_pitch,
                              int pairs, int64_t steps, unfinished *last, int share, vec (*sums)[2],
                              const int tall, const int wide)
{
    const int64_t b_step = g->b_step, segments = g->segments;
    const char *b = g->b + place->column * ITEM;
    fc_fetch wanted = {0};
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t segment = 0; segment < segments; segment++) {
        int64_t offset = g->a_segments[segment];
        for (int64_t step = 0; step < steps; step++) {
            _tile_loadd(4, rows->upper + offset, row_pitch);
            _tile_loadd(6, b, b_step);
            _tile_dpbf16ps(0, 4, 6);
            if (wide) {
                _tile_loadd(7, b + VEC_BYTES, b_step);
                _tile_dpbf16ps(1, 4, 7);
            }
            finish_rows(last, sums, share / 2);
            if (tall) {
                _tile_loadd(5, rows->lower + offset, row_pitch);
                _tile_dpbf16ps(2, 5, 6);
            }
            if (tall && wide)
                _tile_dpbf16ps(3, 5, 7);
            finish_rows(last, sums, share - share / 2);
            const int64_t steps_left = (segments - segment) * steps - step;
            if (!wanted.step || wanted.line > wanted.last)
                wanted = next_fetch(g, place, steps_left * LINES_PER_STEP, 0);
            prefetch_some(&wanted);
            offset += pairs * FC_PAIR_BYTES;
            b += pairs * b_step;
        }
    }
    finish_rows(last, sums, BLOCK_ROWS);
    PUBLISH(sums);
    _tile_stored(0, &sums[0][0], sizeof *sums);
    if (wide)
        _tile_stored(1, &sums[0][1], sizeof *sums);
    if (tall)
        _tile_stored(2, &sums[TILE_ROWS][0], sizeof *sums);
    if (tall && wide)
        _tile_stored(3, &sums[TILE_ROWS][1], sizeof *sums);
    *last = unfinished_at(g, rows, place->column);
}

/* Each call configures the tiles and releases them, since another library may use them in between
 * on the same thread, and a thread that holds them is slower to switch. */
static void multiply(const fc_gemm *product, int64_t row_pitch)
{
    const fc_gemm copy = *product, *g = &copy; /* which the stores cannot alias */
    int pairs = TILE_PAIRS; /* every step takes as many, so that one configuration serves */
    while (g->depth % pairs)
        pairs--;
    const int64_t steps = g->depth / pairs;
    const int share = g->segments ? 1 + (BLOCK_ROWS - 1) / (g->segments * steps) : 0;
    cursor place = {0};
    if (g->ahead_bytes)
        place = (cursor){.ahead = g->ahead, .ahead_end = g->ahead + g->ahead_bytes};
    unfinished last = {0};
    vec sums[BLOCK_ROWS][2];
    configure_tiles(pairs);
    while (place.row < g->rows) {
        const band rows = next_band(g, &place, row_pitch);
        for (place.column = 0; place.column < g->columns; place.column += BLOCK_COLUMNS) {
            const int tall = rows.lower != NULL, wide = g->columns - place.column > VEC_LANES;
            if (tall && wide) /* as constants, which take the branches out of the loop */
                multiply_block(g, &place, &rows, row_pitch, pairs, steps, &last, share, sums, 1, 1);
            else
                multiply_block(g, &place, &rows, row_pitch, pairs, steps, &last, share, sums, tall,
                               wide);
        }
    }
    finish_rows(&last, sums, BLOCK_ROWS);
    _tile_release();
}

const fc_bf16_table fc_bf16_amx = {TILE_PAIRS, fc_bf16_pack, multiply};
