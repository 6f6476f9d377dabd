/* Small matrix products, where a BLAS call would cost more than the arithmetic.
 *
 * A tile of c, up to 6 rows by 2 vectors, stays in registers while k runs: each step loads two
 * vectors of b and one scalar of a for each row. So a may have any strides. b needs rows that are
 * whole vectors, and is packed into a panel on the stack when it has not. The sum over k has a
 * fixed order, so results repeat bit for bit.
 *
 * It is built once for each `real`, which the loader defines, and all plans share it. */

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef long long i64;
typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef real quad __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));

enum { LANES = VECTOR_BYTES / sizeof(real), WIDTH = 2 * LANES, HEIGHT = 6, DEPTH = 256 };

#if defined(__clang__) || __GNUC__ >= 12
#define PICK(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define PICK(x, y, ...) __builtin_shuffle(x, y, (__typeof__(x < y)){__VA_ARGS__})
#endif

/* Fill `panel` with `depth` rows of `width` elements of b, and zeros up to WIDTH. */
static void pack(real *panel, i64 depth, i64 width, const real *b, i64 b_row, i64 b_col) {
    if (width < WIDTH)
        for (i64 p = 0; p < 2 * depth; p++) ((vector *)panel)[p] = (vector){0};
    i64 j = 0;
    if (b_row == 1 && depth >= 4) /* b is stored transposed: turn it 4 by 4 */
        for (; j + 4 <= width; j += 4)
            for (i64 next = 0; next < depth; next += 4) {
                i64 p = next + 4 <= depth ? next : depth - 4; /* the last block may overlap */
                const real *from = b + j * b_col + p;
                quad w = *(quad *)from, x = *(quad *)(from + b_col);
                quad y = *(quad *)(from + 2 * b_col), z = *(quad *)(from + 3 * b_col);
                quad wx0 = PICK(w, x, 0, 4, 1, 5), wx1 = PICK(w, x, 2, 6, 3, 7);
                quad yz0 = PICK(y, z, 0, 4, 1, 5), yz1 = PICK(y, z, 2, 6, 3, 7);
                real *to = panel + p * WIDTH + j;
                *(quad *)to = PICK(wx0, yz0, 0, 1, 4, 5);
                *(quad *)(to + WIDTH) = PICK(wx0, yz0, 2, 3, 6, 7);
                *(quad *)(to + 2 * WIDTH) = PICK(wx1, yz1, 0, 1, 4, 5);
                *(quad *)(to + 3 * WIDTH) = PICK(wx1, yz1, 2, 3, 6, 7);
            }
    for (; j < width; j++)
        for (i64 p = 0; p < depth; p++) panel[p * WIDTH + j] = b[p * b_row + j * b_col];
}

/* Write, or add, `rows` by WIDTH products to c. `rows` is a constant once this is inlined. */
static inline __attribute__((always_inline)) void tile(
    const int rows, i64 depth, const real *a, i64 a_row, i64 a_col, const real *b, i64 b_row,
    real *c, i64 c_row, int adds) {
    vector left[HEIGHT], right[HEIGHT];
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) left[i] = right[i] = (vector){0};
    for (; depth > 0; depth--, a += a_col, b += b_row) {
        vector b_left = *(vector *)b, b_right = *(vector *)(b + LANES);
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            left[i] += a[i * a_row] * b_left;
            right[i] += a[i * a_row] * b_right;
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++, c += c_row) {
        vector *to = (vector *)c;
        if (adds) left[i] += to[0], right[i] += to[1];
        to[0] = left[i], to[1] = right[i];
    }
}

/* Do the tallest tile that fits in `rows`, and return its height. Two tiles of 4 keep more
 * products in flight than one of 6 and one of 2. */
static __attribute__((noinline)) i64 next_tile(
    i64 rows, i64 depth, const real *a, i64 a_row, i64 a_col, const real *b, i64 b_row,
    real *c, i64 c_row, int adds) {
#define TILE(height) (tile(height, depth, a, a_row, a_col, b, b_row, c, c_row, adds), height)
    return rows >= 6 && rows != 8 ? TILE(6) : rows >= 4 ? TILE(4) : TILE(1);
}

static __attribute__((noinline)) void multiply(
    i64 m, i64 n, i64 k, const real *a, i64 a_row, i64 a_col, const real *b, i64 b_row, i64 b_col,
    real *c, i64 c_row, i64 c_col) {
    real panel[DEPTH * WIDTH] __attribute__((aligned(64))), edge[HEIGHT * WIDTH];
    for (i64 p = 0; p == 0 || p < k; p += DEPTH) { /* once even if k is 0, to write the zeros */
        i64 depth = k - p < DEPTH ? k - p : DEPTH;
        for (i64 j = 0; j < n; j += WIDTH) {
            i64 width = n - j < WIDTH ? n - j : WIDTH, stride = b_row;
            const real *columns = b + p * b_row + j * b_col;
            if (b_col != 1 || width < WIDTH) {
                pack(panel, depth, width, columns, b_row, b_col);
                columns = panel, stride = WIDTH;
            }
            int direct = width == WIDTH && c_col == 1;
            for (i64 i = 0, height; i < m; i += height) {
                real *corner = c + i * c_row + j * c_col;
                height = next_tile(m - i, depth, a + i * a_row + p * a_col, a_row, a_col, columns,
                                   stride, direct ? corner : edge, direct ? c_row : WIDTH,
                                   direct && p > 0);
                for (i64 row = 0; !direct && row < height; row++)
                    for (i64 column = 0; column < width; column++) {
                        real *to = corner + row * c_row + column * c_col;
                        *to = (p > 0 ? *to : 0) + edge[row * WIDTH + column];
                    }
            }
        }
    }
}

/* c = a x, where x and the rows of a are contiguous, so that nothing needs packing. */
static __attribute__((noinline)) void dots(
    i64 m, i64 k, const real *a, i64 a_row, const real *x, real *c) {
    for (i64 i = 0; i < m; i++, a += a_row) {
        vector left = {0}, right = {0};
        real total = 0;
        i64 p = 0;
        for (; p + WIDTH <= k; p += WIDTH) {
            left += *(vector *)(a + p) * *(vector *)(x + p);
            right += *(vector *)(a + p + LANES) * *(vector *)(x + p + LANES);
        }
        for (; p < k; p++) total += a[p] * x[p];
        left += right;
        for (int lane = 0; lane < LANES; lane++) total += left[lane];
        c[i] = total;
    }
}

/* c = a b, for a of m by k, b of k by n and a row-major c. Strides count elements. */
void ta_matmul(i64 m, i64 n, i64 k, const real *a, i64 a_row, i64 a_col,
               const real *b, i64 b_row, i64 b_col, real *c) {
    int is_along_rows = a_col == 1 && b_row == 1 && k >= 2 * WIDTH;
    if (is_along_rows && n == 1)
        dots(m, k, a, a_row, b, c);
    else if (is_along_rows && m == 1)
        dots(n, k, b, b_col, a, c);
    else if (n < 4 && m > n) /* too narrow to fill a vector: compute c' = b' a' instead */
        multiply(n, m, k, b, b_col, b_row, a, a_col, a_row, c, 1, n);
    else
        multiply(m, n, k, a, a_row, a_col, b, b_row, b_col, c, n, 1);
}
