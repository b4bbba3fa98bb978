/* Linear layers. They add in the order that torch's own kernels do, so that they
   give the same bits: bbp uses them only where a probe finds that so. Merely close would not
   do, because rounding decides near ties, and margin_loss jumps when the runner-up changes. */

#include "vectors.h"

const long panel_width = WIDTH;

/* c[rows, WIDTH] += a[rows, n] b[n, WIDTH], where b is contiguous. Each `depth` terms are summed on
   their own, and then added to c. `ahead` is fetched into the cache meanwhile, a line every 4 terms. */
INLINE void add_tile(const int rows, const float *a, long a_row, const float *b, long n, long depth,
                     const char *ahead, vec c[ROWS][COLUMNS]) {
    for (long start = 0; start < n; start += depth) {
        const long end = n - start < depth ? n : start + depth;
        vec sums[ROWS][COLUMNS] = {0};
        for (long k = start; k < end; k++) {
            __builtin_prefetch(ahead + 16 * k, 0, 2);
            for (int row = 0; row < rows; row++)
                for (int column = 0; column < COLUMNS; column++)
                    sums[row][column] += a[row * a_row + k] * ((const vec *)(b + k * WIDTH))[column];
        }
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < COLUMNS; column++) c[row][column] += sums[row][column];
    }
}

/* Lay w[outputs, inputs] out as [panel, input, WIDTH], padded with zeros. */
void pack(const float *w, long output_stride, long input_stride, long outputs, long inputs, float *packed) {
    for (long first = 0; first < outputs; first += WIDTH, packed += inputs * WIDTH)
        for (long start = 0; start < inputs; start += 16)
            for (long i = 0; i < WIDTH; i++)
                for (long k = start; k < inputs && k < start + 16; k++)
                    packed[k * WIDTH + i] = first + i < outputs ? w[(first + i) * output_stride + k * input_stride] : 0;
}

/* y[rows, columns] = from + x[rows, n] panel[n, columns]. `from` has the row stride `from_row`. */
INLINE void apply_tile(const int rows, const float *x, long x_row, const float *panel, long n, long depth,
                       const char *ahead, const float *from, long from_row, long columns, float *y, long y_row) {
    vec c[ROWS][COLUMNS] = {0};
    for (int row = 0; row < rows; row++) {
        for (long i = 0; i < columns; i += 16) __builtin_prefetch(y + row * y_row + i, 1, 2);
        if (from && columns == WIDTH) memcpy(c[row], from + row * from_row, 4 * WIDTH);
        else if (from) memcpy(c[row], from + row * from_row, 4 * columns);
    }
    add_tile(rows, x, x_row, panel, n, depth, ahead, c);
    for (int row = 0; row < rows; row++)
        if (columns == WIDTH)
            for (int column = 0; column < COLUMNS; column++) ((vec *)(y + row * y_row))[column] = c[row][column];
        else memcpy(y + row * y_row, c[row], 4 * columns);
}

/* y[rows, outputs] = bias + x[rows, inputs] w'. `bias` may be NULL. */
void linear(const float *x, const float *packed, const float *bias, long rows, long inputs, long outputs,
            long depth, float *y) {
    const long stretch = (768 + depth - 1) / depth * depth; /* of a panel: what stays in the cache */
    for (long start = 0; start < inputs; start += stretch)
        for (long first = 0; first < outputs; first += WIDTH) {
            const long n = inputs - start < stretch ? inputs - start : stretch;
            const long columns = outputs - first < WIDTH ? outputs - first : WIDTH;
            const float *panel = packed + first * inputs + start * WIDTH;
            for (long row = 0, tile = 0; row < rows; tile++) {
                /* The first tiles fetch the next panel, a share each. */
                const char *ahead = (const char *)(panel + inputs * WIDTH) + tile % (WIDTH / 4) * 16 * n;
                float *out = y + row * outputs + first;
                const float *from = start ? out : bias ? bias + first : NULL;
#define APPLY(count) \
    apply_tile(count, x + row * inputs + start, inputs, panel, n, depth, ahead, from, start ? outputs : 0, \
               columns, out, outputs), row += count
                if (rows - row >= ROWS && rows - row != 8) APPLY(ROWS);
                else if (rows - row >= 4) APPLY(4);
                else APPLY(1);
            }
        }
}
