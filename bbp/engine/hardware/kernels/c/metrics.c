/* All metrics in one visit to a row of logits, while it is in the cache. */

#include <float.h>

#include "vectors.h"

#define NOTHING (-INFINITY) /* the logit of a masked token, which also pads a row */

INLINE vec load(const float *row, long i, long n) {
    if (__builtin_expect(i + LANES <= n, 1)) return *(const vec *)(row + i);
    float tail[LANES];
    for (int lane = 0; lane < LANES; lane++) tail[lane] = i + lane < n ? row[i + lane] : NOTHING;
    return *(const vec *)tail;
}

INLINE double total(vec a) {
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += a[lane];
    return sum;
}

/* exp(x) for x <= 0, to float32 precision. It is 0 below -40, which keeps slow subnormals out. */
INLINE vec exponential(vec x) {
    /* Adding 1.5 * 2^23 rounds to an integer n. With 127 more, the low bits are the exponent of 2^n. */
    const float rounder = 12582912.0f + 127;
    vec rounded = x * 1.44269504f + rounder, n = rounded - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2, in two parts */
    vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
    series = ((series * r + 0.5f) * r + 1.0f) * r + 1.0f;
    return (vec)((mask)(series * (vec)((bits)rounded << 23)) & ~(x < -40));
}

/* The columns of one row of scores, as in scores.py. */
enum { TOP, SECOND, BEST, RUNNER_UP, LOG_TOTAL, KL, JS, MASS, SCORES };
enum { STRETCH = 64 * LANES }; /* elements summed in float32 before the sum moves to float64 */
enum { PADDING = 16 };         /* after a row that is written in whole vectors, as in scores.py */

/* The lowest index, other than `skip`, that holds `value`. Only the marked lanes can. */
static long first_index(const float *z, long n, float value, mask lanes, long skip) {
    long first = n;
    for (int lane = 0; lane < LANES; lane++)
        if (lanes[lane])
            for (long i = lane; i < first; i += LANES)
                if (z[i] == value && i != skip) first = i;
    return first < n ? first : 0;
}

/* Fills `out` up to LOG_TOTAL, and `weights` with exp(z - top). */
static void summarise(const float *z, long n, int with_runner_up, float *restrict weights, float *out) {
    vec tops = splat(NOTHING), seconds = tops;
    for (long i = 0; i < n; i += LANES) {
        vec x = load(z, i, n);
        seconds = larger(seconds, smaller(tops, x));
        tops = larger(tops, x);
    }
    float top = NOTHING, second = NOTHING;
    for (int lane = 0; lane < LANES; lane++) {
        second = fmaxf(fmaxf(second, seconds[lane]), fminf(top, tops[lane]));
        top = fmaxf(top, tops[lane]);
    }
    double sum = 0;
    for (long start = 0; start < n; start += STRETCH) {
        vec part = splat(0);
        for (long i = start; i < n && i < start + STRETCH; i += LANES)
            part += *(vec *)(weights + i) = exponential(load(z, i, n) - top);
        sum += total(part);
    }
    long best = first_index(z, n, top, tops == top, -1);
    out[TOP] = top;
    out[SECOND] = second;
    out[BEST] = best;
    out[RUNNER_UP] = with_runner_up ? first_index(z, n, second, tops >= second, best) : 0;
    out[LOG_TOTAL] = log(sum); /* NaN if a logit is NaN or +inf, or if all are masked */
}

/* With u = (q - p) / (q + p), each token adds a term that is never negative:
     KL: q - p - p log(q / p)     JS: (p + q) ((1 + u) log(1 + u) + (1 - u) log(1 - u)) / 4
   Both cancel badly for |u| < 1/4, so there they are summed as series in u. */
static void diverge(const float *intact, const float *known, const float *intact_p, const float *z,
                    const float *weights, long n, float *out) {
    const float top_p = known[TOP], top_q = out[TOP], share_q = exp(-(double)out[LOG_TOTAL]);
    const float shift = known[LOG_TOTAL] - out[LOG_TOTAL];
    double kl = 0, js = 0, mass = 0;
    for (long start = 0; start < n; start += STRETCH) {
        const long end = n - start < STRETCH ? n : start + STRETCH;
        const vec *ps = (const vec *)(intact_p + start);
        vec qs[STRETCH / LANES], log_ratios[STRETCH / LANES], arguments[STRETCH / LANES];
        vec kls = splat(0), jss = kls, masses = kls;
        long count = 0; /* a processor overlaps the turns of short loops better than those of a long one */
        for (long i = start; i < end; i += LANES, count++) {
            qs[count] = *(const vec *)(weights + i) * share_q;
            vec log_ratio = load(z, i, n) - top_q - (load(intact, i, n) - top_p) + shift;
            /* Kept finite, because a masked token multiplies it by 0. `smaller` turns NaN into its bound. */
            log_ratios[count] = larger(smaller(log_ratio, splat(FLT_MAX)), splat(-FLT_MAX));
        }
        for (long i = 0; i < count; i++) {
            vec both = ps[i] + qs[i] + 1e-35f, gain = qs[i] - ps[i], gap = magnitude(gain), near = both * 0.25f;
            /* Near: s = u. Far: s = |u| / (2 + |u|), for log(1 + |u|) = 2 atanh(s). */
            arguments[i] = if_less(gap, near, gain, gap) / if_less(gap, near, both, both * 2 + gap);
        }
        for (long i = 0; i < count; i++) {
            /* This loop has time to spare for fetching the next stretch, and the next row's logits. */
            __builtin_prefetch(intact + end + i * LANES, 0, 2);
            __builtin_prefetch(intact_p + end + i * LANES, 0, 2);
            __builtin_prefetch(z + n + start + i * LANES, 0, 2);
            vec p = ps[i], q = qs[i], both = p + q + 1e-35f, gain = q - p, gap = magnitude(gain);
            vec near = both * 0.25f, s = arguments[i];
            vec ss = s * s, series = ((ss * (1.0f / 11) + 1.0f / 9) * ss + 1.0f / 7) * ss + 0.2f;
            vec atanh_rest = s * ss * (series * ss + 1.0f / 3);
            vec near_js = ss * (((ss * (1.0f / 56) + 1.0f / 30) * ss + 1.0f / 12) * ss + 0.5f);
            vec far_js = both * (s + atanh_rest) * 2 - smaller(p, q) * magnitude(log_ratios[i]);
            kls += if_less(gap, near, both * (ss - (1.0f - s) * atanh_rest), gain - p * log_ratios[i]);
            jss += if_less(gap, near, both * near_js, far_js);
            masses += q;
        }
        kl += total(kls), js += total(jss), mass += total(masses);
    }
    out[KL] = kl, out[JS] = js / 2, out[MASS] = mass;
}

/* The intact pass does not diverge from itself. */
static void weigh(const float *weights, long n, float *out) {
    const float share = exp(-(double)out[LOG_TOTAL]);
    double mass = 0;
    for (long start = 0; start < n; start += STRETCH) {
        vec part = splat(0);
        for (long i = start; i < n && i < start + STRETCH; i += LANES) part += *(const vec *)(weights + i) * share;
        mass += total(part);
    }
    out[KL] = out[JS] = 0, out[MASS] = mass;
}

/* Fills p[rows, n + PADDING] from [rows, n] logits and their scores, with the bits that `diverge` gives q. */
void probabilities(const float *logits, const float *known, long rows, long n, float *p) {
    for (long row = 0; row < rows; row++, logits += n, known += SCORES, p += n + PADDING) {
        const float top = known[TOP], share = exp(-(double)known[LOG_TOTAL]);
        for (long i = 0; i < n; i += LANES) *(vec *)(p + i) = exponential(load(logits, i, n) - top) * share;
    }
}

/* Score [rows, n] logits against the intact ones, their scores and their probabilities, which are all NULL for
   the intact pass. `scratch` holds n + PADDING floats. */
void score(const float *logits, const float *intact, const float *known, const float *p, long rows, long n,
           float *scratch, float *out) {
    for (long row = 0; row < rows; row++, logits += n, out += SCORES) {
        summarise(logits, n, !intact, scratch, out);
        if (intact) diverge(intact + row * n, known + row * SCORES, p + row * (n + PADDING), logits, scratch, n, out);
        else weigh(scratch, n, out);
    }
}
