/* Vectors of `real`, and the register tile at the heart of every matrix product.
 *
 * A tile of c, some rows by some vectors, stays in registers while k runs: each step loads those
 * vectors of b, and one scalar of a for each row. So a may have any strides. 6 rows by 2 vectors
 * fill 16 registers, and it takes 8 sums to keep the multipliers busy. */

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef real quad __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));

enum { LANES = VECTOR_BYTES / sizeof(real), WIDTH = 2 * LANES, HEIGHT = 6 };

#define VECTOR(address) (*(vector *)(address))
#define INLINED static inline __attribute__((always_inline, unused))
#define APART static __attribute__((noinline, unused))

/* A loop of a few turns, known once inlined, whose variables are to stay in registers. */
#if defined(__clang__) /* which, given a number, would unroll before it knows the count */
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif

#if defined(__clang__) || __GNUC__ >= 12
#define PICK(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define PICK(x, y, ...) __builtin_shuffle(x, y, (__typeof__(x < y)){__VA_ARGS__})
#endif

/* Load a vector that several products use. Left alone, gcc may load it again for each. */
INLINED vector loaded(const real *from) {
    vector x = VECTOR(from);
#if defined(__AVX__) && !defined(__clang__)
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINED i64 least(i64 x, i64 y) { return x < y ? x : y; }

/* Transpose a block of 4 by 4. */
INLINED void turn(quad x[4]) {
    quad low01 = PICK(x[0], x[1], 0, 4, 1, 5), high01 = PICK(x[0], x[1], 2, 6, 3, 7);
    quad low23 = PICK(x[2], x[3], 0, 4, 1, 5), high23 = PICK(x[2], x[3], 2, 6, 3, 7);
    x[0] = PICK(low01, low23, 0, 1, 4, 5), x[1] = PICK(low01, low23, 2, 3, 6, 7);
    x[2] = PICK(high01, high23, 0, 1, 4, 5), x[3] = PICK(high01, high23, 2, 3, 6, 7);
}

/* Add `depth` steps to `sums`, which holds `rows` by `vectors`. Both must be constants, and
 * the latter at most 4. Row i of a starts at a_rows[i], and vector v of b at b_vectors[v]. */
INLINED void tile(const int rows, const int vectors, vector *sums, i64 depth, const real *a,
                  const i64 *a_rows, i64 a_col, const real *b, const i64 *b_vectors, i64 b_row) {
    for (; depth > 0; depth--, a += a_col, b += b_row) {
        vector row[4];
        EACH(v, vectors) row[v] = loaded(b + b_vectors[v]);
        EACH(i, rows) EACH(v, vectors) sums[i * vectors + v] += a[a_rows[i]] * row[v];
    }
}
