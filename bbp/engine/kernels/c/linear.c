/* Linear layers and causal attention. They add in the order that torch's own kernels do, so that they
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

/* exp(x) for x <= 0, with the polynomial of torch's attention (its exp_u20, which comes from oneDNN). */
INLINE vec rough_exponential(vec x) {
    vec above = x * 1.44269504f + 0.5f, nearest = above + ROUNDER - ROUNDER;
    vec n = if_less(above, nearest, nearest - 1, nearest), r = x - n * 0.693147182f;
    vec series = ((r * 0.00828929059f + 0.0418978221f) * r + 0.166676521f) * r + 0.499991506f;
    series = (series * r + 0.999999701f) * r + 1.0f;
    return if_less(x, splat(-60), splat(0), series * power_of_two(n)); /* subnormals are slow */
}

/* Turn the first `seen` of `n` scores into unnormalized weights and the rest into 0. Returns their sum. */
INLINE float weigh(float *scores, long seen, long n) {
    for (long i = seen; i < n; i++) scores[i] = -INFINITY;
    vec tops = splat(-INFINITY), sums = splat(0);
    for (long i = 0; i < n; i += LANES) tops = larger(tops, *(vec *)(scores + i));
    float top = tops[0], sum[LANES];
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (long i = 0; i < n; i += LANES) sums += *(vec *)(scores + i) = rough_exponential(*(vec *)(scores + i) - top);
    memcpy(sum, &sums, sizeof sum);
    for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) sum[lane] += sum[lane + half];
    return sum[0];
}

/* Causal attention over one window. q is [heads, n, size], k and v are [heads / group, n, size],
   `strides` has the head and position strides of each, and out is [n, heads, size].
   Returns 0 if memory ran out. */
int attend(const float *q, const float *k, const float *v, const long *strides, long heads, long group, long n,
           long size, long depth, float scale, float *out) {
    const long padded_n = round_up(n, WIDTH), padded_size = round_up(size, WIDTH);
    const long bytes = round_up(4 * (padded_n * (size + padded_size + ROWS) + ROWS * size), 64);
    float *keys = aligned_alloc(64, bytes);
    if (!keys) return 0;
    memset(keys, 0, bytes);
    float *values = keys + padded_n * size, *scores = values + padded_n * padded_size;
    float *queries = scores + ROWS * padded_n;
    for (long head = 0; head < heads; head++) {
        if (head % group == 0) {
            pack(k + head / group * strides[2], strides[3], 1, n, size, keys);
            for (long i = 0; i < n; i++)
                for (long d = 0; d < size; d += WIDTH)
                    memcpy(values + d * n + i * WIDTH, v + head / group * strides[4] + i * strides[5] + d,
                           4 * (size - d < WIDTH ? size - d : WIDTH));
        }
        for (long first = 0; first < n; first += ROWS) {
            const long rows = n - first < ROWS ? n - first : ROWS, seen = first + rows;
            float shares[ROWS];
            for (long row = 0; row < rows; row++)
                memcpy(queries + row * size, q + head * strides[0] + (first + row) * strides[1], 4 * size);
            for (long i = 0; i < seen; i += WIDTH) {
                vec c[ROWS][COLUMNS] = {0};
                add_tile(ROWS, queries, size, keys + i * size, size, depth, (char *)keys, c);
                for (int row = 0; row < ROWS; row++)
                    for (int column = 0; column < COLUMNS; column++)
                        ((vec *)(scores + row * padded_n + i))[column] = c[row][column] * scale;
            }
            for (long row = 0; row < rows; row++)
                shares[row] = 1 / weigh(scores + row * padded_n, first + row + 1, round_up(seen, LANES));
            for (long d = 0; d < size; d += WIDTH) {
                vec c[ROWS][COLUMNS] = {0};
                add_tile(ROWS, scores, padded_n, values + d * n, seen, depth, (char *)values, c);
                for (long row = 0; row < rows; row++) {
                    for (int column = 0; column < COLUMNS; column++) c[row][column] *= shares[row];
                    memcpy(out + ((first + row) * heads + head) * size + d, c[row],
                           4 * (size - d < WIDTH ? size - d : WIDTH));
                }
            }
        }
    }
    free(keys);
    return 1;
}
