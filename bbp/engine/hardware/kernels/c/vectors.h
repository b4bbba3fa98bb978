/* Vectors as wide as the processor's, through the vector extensions of GCC and Clang. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
enum { LANES = 16, COLUMNS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, COLUMNS = 2 };
#else
enum { LANES = 4, COLUMNS = 2 };
#endif
enum { ROWS = 6, WIDTH = LANES * COLUMNS }; /* the tile of a product that fits the registers */

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES), aligned(4)));
#define INLINE static inline __attribute__((always_inline))

INLINE vec splat(float x) { return x - (vec){0}; }
#if defined(__AVX512F__) /* compilers do not find these single instructions themselves */
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec if_less(vec a, vec b, vec yes, vec no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}
#elif defined(__AVX__)
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec if_less(vec a, vec b, vec yes, vec no) { return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ)); }
#else
INLINE vec if_less(vec a, vec b, vec yes, vec no) {
    return (vec)(((a < b) & (mask)yes) | (~(a < b) & (mask)no));
}
INLINE vec larger(vec a, vec b) { return if_less(b, a, a, b); }
INLINE vec smaller(vec a, vec b) { return if_less(a, b, a, b); }
#endif
INLINE vec magnitude(vec a) { return (vec)((mask)a & 0x7fffffff); }
