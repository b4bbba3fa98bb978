/* Linear layers. They add in the order that torch's own kernels do, so that they
   give the same bits: bbp uses them only where a probe finds that so. Merely close would not
   do, because rounding decides near ties, and margin_loss jumps when the runner-up changes. */

#include "vectors.h"

const long panel_width = WIDTH;

enum { CACHED_WEIGHTS = 1 << 15 };                /* as many as stay in a second-level cache beside the rest */
enum { SHARES = 16, AHEAD = 4 * WIDTH / SHARES }; /* tiles that fetch the next weights, and their bytes for each term */
enum { TURN = WIDTH > 16 ? 4 : 8 };               /* terms in a turn of the inner loop, which fetches one cache line */

/* Lay w[outputs, inputs] out as [panel, input, WIDTH], padded with zeros. */
void pack(const float *w, long output_stride, long input_stride, long outputs, long inputs, float *packed) {
    for (long first = 0; first < outputs; first += WIDTH, packed += inputs * WIDTH)
        for (long start = 0; start < inputs; start += 16)
            for (long i = 0; i < WIDTH; i++)
                for (long k = start; k < inputs && k < start + 16; k++)
                    packed[k * WIDTH + i] = first + i < outputs ? w[(first + i) * output_stride + k * input_stride] : 0;
}

/* y[rows, WIDTH] = from + x[rows, n] panel[n, WIDTH], where each `depth` terms are summed on their own, and then
   added. `turn` divides both, and names in `_row` are strides. `ahead` is fetched into the cache meanwhile. */
INLINE void apply_tile(const int rows, const int turn, const float *x, long x_row, const float *panel, long n,
                       long depth, const char *ahead, const float *from, long from_row, float *y, long y_row) {
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < WIDTH; i += 16) __builtin_prefetch(y + row * y_row + i, 1, 3);
    for (long start = 0; start < n; start += depth, from = y, from_row = y_row) {
        const long end = n - start < depth ? n : start + depth;
        vec sums[ROWS][COLUMNS] = {0};
        for (long k = start; k < end; k += turn, ahead += turn * AHEAD) {
            __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 8
            for (long i = k; i < k + turn; i++)
                for (int row = 0; row < rows; row++)
                    for (int column = 0; column < COLUMNS; column++)
                        sums[row][column] += x[row * x_row + i] * ((const vec *)(panel + i * WIDTH))[column];
        }
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < COLUMNS; column++)
                ((vec *)(y + row * y_row))[column] = ((const vec *)(from + row * from_row))[column] + sums[row][column];
    }
}

/* As `linear`, for whole panels. A few rows of x meet a group of panels, which stays cached for the next rows. */
INLINE void apply_panels(const int turn, const float *x, const float *packed, const float *bias, long rows,
                         long inputs, long outputs, long depth, float *y, long y_row) {
    static const float zeros[WIDTH];
    const long stretch = (768 + depth - 1) / depth * depth; /* of the inputs, in one visit to y */
    for (long start = 0; start < inputs; start += stretch) {
        const long n = inputs - start < stretch ? inputs - start : stretch;
        const long group = n * WIDTH < CACHED_WEIGHTS ? CACHED_WEIGHTS / n / WIDTH * WIDTH : WIDTH;
        for (long lowest = 0; lowest < outputs; lowest += group) {
            const long end = outputs - lowest < group ? outputs : lowest + group;
            for (long row = 0, tile = 0; row < rows; tile++) {
                /* Tiles one row short use up the remainder. Shorter ones cannot keep the multipliers busy. */
                const int count = (rows - row) % ROWS == 0 ? ROWS : rows - row >= ROWS - 1 ? ROWS - 1 : 1;
                for (long first = lowest; first < end; first += WIDTH) {
                    const float *panel = packed + first * inputs + start * WIDTH;
                    const char *ahead = (const char *)(panel + group * inputs) + tile % SHARES * AHEAD * n;
                    float *out = y + row * y_row + first;
                    const float *from = start ? out : bias ? bias + first : zeros;
#define APPLY(rows) \
    apply_tile(rows, turn, x + row * inputs + start, inputs, panel, n, depth, ahead, from, start ? y_row : 0, \
               out, y_row)
                    if (count == ROWS) APPLY(ROWS);
                    else if (count == ROWS - 1) APPLY(ROWS - 1);
                    else APPLY(1);
                }
                row += count;
            }
        }
    }
}

/* y[rows, outputs] = bias + x[rows, inputs] w'. `bias` may be NULL. */
void linear(const float *x, const float *packed, const float *bias, long rows, long inputs, long outputs,
            long depth, float *y) {
    const long rest = outputs % WIDTH, whole = outputs - rest;
    if (inputs % TURN || depth % TURN) apply_panels(1, x, packed, bias, rows, inputs, whole, depth, y, outputs);
    else apply_panels(TURN, x, packed, bias, rows, inputs, whole, depth, y, outputs);
    if (rest == 0) return;
    float last_bias[WIDTH] = {0}, last[ROWS][WIDTH]; /* the last panel is padded, and y is not */
    if (bias) memcpy(last_bias, bias + whole, 4 * rest);
    for (long row = 0; row < rows; row += ROWS) {
        const long count = rows - row < ROWS ? rows - row : ROWS;
        linear(x + row * inputs, packed + whole * inputs, last_bias, count, inputs, WIDTH, depth, last[0]);
        for (long i = 0; i < count; i++) memcpy(y + (row + i) * outputs + whole, last[i], 4 * rest);
    }
}
