/* Matrix products on one thread, for any sizes and strides. It follows tile.h.
 *
 * b is cut into blocks that stay in the second cache. A few rows of a stay in the first while tiles
 * cross a block, so a is read once for each block, and c is written along its rows. The tiles need
 * whole vectors of b. Where it has none, or many rows are to cross it, a block is first packed into
 * panels, each WIDTH wide and contiguous. A result too narrow for vectors is computed transposed,
 * or as dot products. The order of each sum depends on k and the method alone. */

/* A first step waits for this file. These passes take a quarter of that time, and gain nothing. */
#if !defined(__clang__)
#pragma GCC optimize("no-tree-vectorize", "no-schedule-insns2", "no-gcse", "no-tree-pre", \
                     "no-tree-vrp", "no-thread-jumps", "no-ipa-cp", "no-rerun-cse-after-loop", \
                     "no-tree-dominator-opts")
#endif

enum { DEPTH = 256, BLOCK = (128 << 10) / sizeof(real), MOST_TERMS = 64, NARROW = 4 };

/* c = start + a[0] b[0] + a[1] b[1] + ..., for each a of m by k and b of k by n. Strides count
 * elements, and so do a_at and b_at, which move every term. `start` has the strides of c, and may
 * be c, or null for zero. */
typedef struct {
    i64 m, n, k, terms;
    const real *const *a;
    i64 a_at, a_row, a_col;
    const real *const *b;
    i64 b_at, b_row, b_col;
    const real *start;
    real *c;
    i64 c_row, c_col;
} product;

INLINED void keep_rows(product *x, i64 first, i64 count) {
    x->m = count, x->a_at += first * x->a_row, x->c += first * x->c_row;
    if (x->start) x->start += first * x->c_row;
}

INLINED void keep_columns(product *x, i64 first, i64 count) {
    x->n = count, x->b_at += first * x->b_col, x->c += first * x->c_col;
    if (x->start) x->start += first * x->c_col;
}

INLINED void keep_depth(product *x, i64 first, i64 count) {
    x->k = count, x->a_at += first * x->a_col, x->b_at += first * x->b_row;
}

INLINED void keep_terms(product *x, i64 first, i64 count) {
    x->terms = count, x->a += first, x->b += first;
}

/* Return c' = start' + b' a'. */
INLINED product transposed(const product *x) {
    return (product){x->n, x->m, x->k, x->terms, x->b, x->b_at, x->b_col, x->b_row,
                     x->a, x->a_at, x->a_col, x->a_row, x->start, x->c, x->c_col, x->c_row};
}

/* Write `rows` by `columns` sums, which are `lead` apart, from row i and column j on. */
APART void store(const product *x, i64 i, i64 j, i64 rows, i64 columns, const real *sums,
                 i64 lead) {
    const i64 c_col = x->c_col;
    for (rows += i; i < rows; i++, sums += lead) {
        real *c = x->c + i * x->c_row + j * c_col;
        const real *start = x->start ? x->start + i * x->c_row + j * c_col : 0;
        i64 at = 0;
        for (; c_col == 1 && at + 4 <= columns; at += 4) {
            quad sum = *(const quad *)(sums + at);
            if (start) sum += *(const quad *)(start + at);
            *(quad *)(c + at) = sum;
        }
        for (; at < columns; at++)
            c[at * c_col] = start ? sums[at] + start[at * c_col] : sums[at];
    }
}

/* Cover rows `top` to `bottom` and columns `left` to `right` with tiles. If b is packed, the panel
 * for column j lies j * spread further on; if not, `spread` is 0. A tile that overhangs the rows
 * repeats its first. One that `may_overhang` the columns moves its last vector back over the one
 * before, so that both give the same values there. */
INLINED void sweep(const int rows, const int vectors, const int may_overhang, const product *x,
                   i64 spread, i64 top, i64 bottom, i64 left, i64 right) {
    const int is_direct = x->c_col == 1 && right >= LANES;
    const i64 step = spread ? spread : 1, c_row = x->c_row;
    for (i64 i = top; i < bottom; i += rows) {
        const i64 height = least(rows, bottom - i), a_at = x->a_at + i * x->a_row;
        i64 a_rows[HEIGHT], b_vectors[4], columns[4];
        EACH(row, rows) a_rows[row] = (row && row < height ? row : 0) * x->a_row;
        for (i64 j = left; j < right; j += vectors * LANES) {
            vector sums[2 * HEIGHT];
            EACH(v, vectors) {
                const int moves = may_overhang && v == vectors - 1;
                const i64 back = moves ? least(0, right - j - vectors * LANES) : 0;
                columns[v] = v * LANES + back;
                b_vectors[v] = v / 2 * WIDTH * step + v % 2 * LANES + (spread ? 0 : back);
            }
            EACH(at, rows * vectors) sums[at] = (vector){0};
            for (i64 t = 0; t < x->terms; t++)
                tile(rows, vectors, sums, x->k, x->a[t] + a_at, a_rows, x->a_col,
                     x->b[t] + x->b_at + j * step, b_vectors, x->b_row);
            if (!is_direct) {
                real edge[2 * HEIGHT * LANES];
                EACH(row, rows) EACH(v, vectors)
                    VECTOR(edge + row * vectors * LANES + columns[v]) = sums[row * vectors + v];
                store(x, i, j, height, least(vectors * LANES, right - j), edge, vectors * LANES);
                continue;
            }
            if (x->start) {
                const real *start = x->start + i * c_row + j;
                EACH(row, rows) {
                    EACH(v, vectors) sums[row * vectors + v] += VECTOR(start + columns[v]);
                    start += row + 1 < height ? c_row : 0;
                }
            }
            real *c = x->c + i * c_row + j;
            EACH(row, rows) if (row < height)
                EACH(v, vectors) VECTOR(c + row * c_row + columns[v]) = sums[row * vectors + v];
        }
    }
}

#define SWEEP(name, ...)                                                                      \
    APART void name(const product *x, i64 spread, i64 top, i64 bottom, i64 left, i64 right) { \
        sweep(__VA_ARGS__, x, spread, top, bottom, left, right);                              \
    }
SWEEP(sweep_tall, 6, 2, 0)
SWEEP(sweep_short, 4, 2, 1)
SWEEP(sweep_odd, 3, 3, 1)
SWEEP(sweep_flat, 2, 4, 0)
SWEEP(sweep_narrow, 6, 1, 0)

/* Cover c with the tiles that waste least. A b of less than a vector's width must be packed. */
APART void cover(const product *x, i64 spread) {
    const i64 m = x->m, n = x->n, vectors = (n + LANES - 1) / LANES;
    if (vectors <= 1) return sweep_narrow(x, spread, 0, m, 0, n);
    const i64 even = vectors % 2 ? (vectors - 3) * LANES : n - n % WIDTH;
    const i64 flat = m <= 2 ? even - even % (2 * WIDTH) : 0;
    /* Two tiles of 4 rows keep more products in flight than one of 6 and one of 2. */
    const i64 over = m % 6, tall = over == 5 ? m : m - over - 6 * (over && over <= 2 && m > 6);
    if (flat) sweep_flat(x, spread, 0, m, 0, flat);
    if (flat < even && tall) sweep_tall(x, spread, 0, tall, flat, even);
    if (flat < even && tall < m) sweep_short(x, spread, tall, m, flat, even);
    if (even < n) (vectors % 2 ? sweep_odd : sweep_short)(x, spread, 0, m, even, n);
}

/* Fill half of a panel with `depth` rows of `width` elements of b, and zeros up to LANES. */
APART void pack(real *panel, i64 depth, i64 width, const real *b, i64 b_row, i64 b_col) {
    const int is_whole = b_col == 1 && width == LANES;
    for (i64 p = 0; (is_whole || width < LANES) && p < depth; p++)
        if (is_whole)
            VECTOR(panel + p * WIDTH) = VECTOR(b + p * b_row);
        else
            VECTOR(panel + p * WIDTH) = (vector){0};
    i64 j = is_whole ? width : 0;
    if (b_row == 1 && depth >= 4)
        for (; j + 4 <= width; j += 4)
            for (i64 next = 0; next < depth; next += 4) {
                const i64 p = least(next, depth - 4); /* the last block may overlap */
                quad block[4];
                EACH(at, 4) block[at] = *(const quad *)(b + (j + at) * b_col + p);
                turn(block);
                EACH(at, 4) *(quad *)(panel + (p + at) * WIDTH + j) = block[at];
            }
    for (; j < width; j++)
        for (i64 p = 0; p < depth; p++) panel[p * WIDTH + j] = b[p * b_row + j * b_col];
}

/* Do a product whose b fits in a block, by way of a packed copy. */
APART void cover_packed(const product *x) {
    const i64 n = x->n, k = x->k, b_row = x->b_row, spread = x->terms * k, width = least(n, LANES);
    vector room[(n + WIDTH - 1) / WIDTH * 2 * spread + 2] __attribute__((aligned(64)));
    const real *b[MOST_TERMS];
    for (i64 t = 0; t < x->terms; t++) {
        real *panels = (real *)(room + 2 * t * k);
        const real *from = x->b[t] + x->b_at;
        i64 j = 0;
        for (; x->b_col == 1 && j + WIDTH <= n; j += WIDTH)
            for (i64 p = 0; p < k; p++)
                EACH(v, 2) ((vector *)(panels + j * spread))[2 * p + v] =
                    ((const vector *)(from + p * b_row + j))[v];
        for (; j < n; j += LANES)
            pack(panels + (j - j % WIDTH) * spread + j % WIDTH, k, width,
                 from + least(j, n - width) * x->b_col, b_row, x->b_col);
        b[t] = panels;
    }
    product packed = *x;
    packed.b = b, packed.b_at = 0, packed.b_row = WIDTH;
    cover(&packed, spread);
}

/* Do a product of at most DEPTH steps in all. Rows of b that lie far apart crowd each other out of
 * the caches, so packing them pays sooner. */
APART void by_tiles(const product *x) {
    const i64 depth = x->terms * x->k, gap = (x->b_row < 0 ? -x->b_row : x->b_row) * sizeof(real);
    const i64 few_rows = gap > 1024 ? 8 : 24;
    const int packs = x->b_col != 1 || (x->m > few_rows && depth * gap > 16 << 10);
    if (!packs && x->n >= LANES && depth * x->n <= BLOCK) return cover(x, 0);
    i64 most = BLOCK / DEPTH;
    while (most < x->n && 2 * most * (depth + !depth) <= BLOCK) most *= 2;
    for (i64 j = 0, width; j < x->n; j += width) {
        product block = *x;
        width = x->n - j < most + WIDTH ? x->n - j : most; /* so that no sliver is left */
        keep_columns(&block, j, width);
        packs || width < LANES ? cover_packed(&block) : cover(&block, 0);
    }
}

/* Return four numbers with the same sum as those of x. */
INLINED quad folded(vector x) {
    union { vector whole; quad parts[(LANES + 3) / 4]; } all = {.parts = {{0}}};
    all.whole = x;
    EACH(at, LANES / 4 - 1) all.parts[0] += all.parts[at + 1];
    return all.parts[0];
}

/* Do one product as dot products, 4 rows by 2 columns at a time. The rows of a and the columns of b
 * are contiguous, and at least a vector long. Their last vector overlaps, and is masked. */
APART void by_dots(const product *x) {
    typedef __typeof__((vector){0} < (vector){0}) mask;
    const i64 k = x->k, m = x->m, n = x->n, c_row = x->c_row, c_col = x->c_col, last = k - LANES;
    vector lanes;
    EACH(lane, LANES) lanes[lane] = lane;
    const mask is_new = lanes >= (real)(LANES - k % LANES);
    for (i64 i = 0; i < m; i += 4)
        for (i64 j = 0; j < n; j += 2) {
            const real *a[4], *b[2];
            vector sums[2][4] = {0};
            EACH(row, 4) a[row] = x->a[0] + x->a_at + least(i + row, m - 1) * x->a_row;
            EACH(col, 2) b[col] = x->b[0] + x->b_at + least(j + col, n - 1) * x->b_col;
            for (i64 p = 0; p <= last; p += LANES)
                EACH(row, 4) EACH(col, 2) sums[col][row] += loaded(a[row] + p) * loaded(b[col] + p);
            if (k % LANES)
                EACH(row, 4) EACH(col, 2) sums[col][row] += (vector)(is_new & (mask)(
                    VECTOR(a[row] + last) * VECTOR(b[col] + last)));
            quad totals[2];
            EACH(col, 2) {
                quad block[4];
                EACH(row, 4) block[row] = folded(sums[col][row]);
                turn(block);
                totals[col] = (block[0] + block[1]) + (block[2] + block[3]);
            }
            if (!x->start && i + 4 <= m) {
                real *c = x->c + i * c_row + j * c_col;
                EACH(col, 2) if (j + col < n)
                    EACH(row, 4) c[row * c_row + col * c_col] = totals[col][row];
            } else
                for (i64 col = 0; col < least(2, n - j); col++)
                    store(x, i, j + col, least(4, m - i), 1, (const real *)&totals[col], 1);
        }
}

/* The same for a b of at most DEPTH by NARROW, whose columns are first made contiguous. */
APART void by_gathered_dots(const product *x) {
    real columns[NARROW * DEPTH] __attribute__((aligned(64)));
    const real *b = x->b[0] + x->b_at, *gathered = columns;
    for (i64 j = 0; j < x->n; j++)
        for (i64 p = 0; p < x->k; p++) columns[j * x->k + p] = b[p * x->b_row + j * x->b_col];
    product y = *x;
    y.b = &gathered, y.b_at = 0, y.b_col = x->k;
    by_dots(&y);
}

/* A way to do a product, and how many terms and steps of each it takes at a time. */
typedef struct {
    void (*run)(const product *);
    i64 terms, depth;
} method;

/* Return the best method, and transpose the product if that needs it. */
APART method choose(product *x) {
    const int has_dots = x->a_col == 1 && x->b_row == 1 && x->k >= 2 * LANES;
    if (x->n <= NARROW && x->m > x->n) {
        if (has_dots) return (method){by_dots, 1, 64 * DEPTH};
        if (x->a_col == 1 && x->k >= 2 * LANES) return (method){by_gathered_dots, 1, DEPTH};
        if (x->a_row == 1) *x = transposed(x);
    } else if (has_dots && x->m <= NARROW && x->k >= 4 * LANES) {
        *x = transposed(x);
        return (method){by_dots, 1, 64 * DEPTH};
    }
    if (x->m <= 2 && x->b_col == 1 && x->k * x->n > 2 * BLOCK && x->n >= 16 * WIDTH)
        return (method){by_tiles, 1, 8}; /* b is read once, so best along its rows */
    /* A transposed a takes a cache line for each step, and the next tile down needs it again. */
    const i64 depth = x->a_col == 1 ? DEPTH : DEPTH / 2;
    const int are_deep = x->terms > 1 && x->terms * x->k > depth;
    return (method){by_tiles, are_deep ? (x->k < depth ? depth / x->k : 1) : MOST_TERMS, depth};
}

/* Do a product in pieces that the method takes. The pieces of k are alike, so none is short. */
APART void multiply_by(method how, const product *x) {
    if (x->terms <= how.terms && x->k <= how.depth) return how.run(x);
    const i64 pieces = x->k ? (x->k + how.depth - 1) / how.depth : 1;
    for (i64 t = 0; t < x->terms; t += how.terms)
        for (i64 at = 0; at < pieces; at++) {
            const i64 first = x->k * at / pieces;
            product piece = *x;
            keep_terms(&piece, t, least(how.terms, x->terms - t));
            keep_depth(&piece, first, x->k * (at + 1) / pieces - first);
            if (t || at) piece.start = x->c;
            how.run(&piece);
        }
}
