/* The matrix products of a plan, cut into parts for the thread pool. It follows multiply.h.
 *
 * A product is cut along the axis that a batch would lie along, so that each core works on the rows
 * that it has just written: the stack, the rows of c, or, for a weight's gradient, the sum. Partial
 * sums are added in order. The cuts depend on the sizes alone, and so do the results.
 *
 * Strides count elements, and c and `start` are row-major. */

enum {
    LEAST_SHARED = 2400000, /* the `cost` of about 12 microseconds */
    MOST_PARTS = 64,
    LONG_PART = 128, /* rows, columns or steps; enough to repay packing b, or a partial sum */
    PARTIAL_ROOM = (192 << 10) / sizeof(real),
};

/* A product, and for each of `parts` a share of `size` rows, columns, steps, terms or matrices. */
typedef struct {
    product whole;
    method how;
    i64 size, parts;
    real *partials;
    i64 inner, a_outer, a_inner, b_outer, b_inner;
} job;

/* Return about how long a product takes: moving an element is worth 8 multiplications. */
INLINED double cost(const product *x) {
    const double m = x->m, n = x->n, k = x->k * x->terms;
    return (m * n * k + 8 * (m * n + m * k + k * n)) * sizeof(real);
}

/* Return a power of two, from 2 up to `most`. */
INLINED i64 parts_for(double work, i64 most) {
    i64 parts = 2;
    while (2 * parts <= least(most, MOST_PARTS) && parts * LEAST_SHARED <= work) parts *= 2;
    return parts;
}

INLINED i64 first_of(const job *all, i64 part) { return all->size * part / all->parts; }

static void some_rows(void *context, i64 part) {
    const job *all = context;
    product x = all->whole;
    keep_rows(&x, first_of(all, part), first_of(all, part + 1) - first_of(all, part));
    multiply_by(all->how, &x);
}

static void some_panels(void *context, i64 part) {
    const job *all = context;
    product x = all->whole;
    const i64 first = WIDTH * first_of(all, part);
    keep_columns(&x, first, least(WIDTH * first_of(all, part + 1), x.n) - first);
    multiply_by(all->how, &x);
}

static void some_of_sum(void *context, i64 part) {
    const job *all = context;
    product x = all->whole;
    const i64 first = first_of(all, part), count = first_of(all, part + 1) - first;
    x.terms > 1 ? keep_terms(&x, first, count) : keep_depth(&x, first, count);
    if (part) x.start = 0, x.c = all->partials + (part - 1) * x.m * x.n;
    multiply_by(all->how, &x);
}

static void some_of_stack(void *context, i64 part) {
    const job *all = context;
    for (i64 at = first_of(all, part); at < first_of(all, part + 1); at++) {
        const i64 outer = at / all->inner, inner = at % all->inner;
        product x = all->whole;
        x.a_at = outer * all->a_outer + inner * all->a_inner;
        x.b_at = outer * all->b_outer + inner * all->b_inner;
        x.c += at * x.m * x.n;
        multiply_by(choose(&x), &x);
    }
}

APART void share_sum(job *all) {
    const i64 size = all->whole.m * all->whole.n;
    real partials[(all->parts - 1) * size] __attribute__((aligned(64))), *c = all->whole.c;
    all->partials = partials;
    ta_parallel(some_of_sum, all, all->parts);
    for (const real *from = partials; from < partials + (all->parts - 1) * size; from += size) {
        i64 at = 0;
        for (; at + LANES <= size; at += LANES) VECTOR(c + at) += VECTOR(from + at);
        for (; at < size; at++) c[at] += from[at];
    }
}

APART void share(product *x) {
    if (!x->m || !x->n) return;
    const method how = choose(x);
    const double work = cost(x);
    if (work < LEAST_SHARED) return multiply_by(how, x);
    const i64 m = x->m, n = x->n, depth = x->k * x->terms;
    job all = {*x, how};
    if (depth >= 2 * m && depth >= 2 * n && depth >= 2 * LONG_PART && m * n <= PARTIAL_ROOM / 2) {
        all.size = x->terms > 1 ? x->terms : x->k;
        const i64 most = least(depth / (2 * LONG_PART), 1 + PARTIAL_ROOM / (m * n));
        all.parts = parts_for(work, least(most, all.size));
        share_sum(&all);
    } else if (m >= n || m >= 2 * LONG_PART || n <= WIDTH) {
        all.size = m, all.parts = least(parts_for(work, m / LONG_PART), m);
        ta_parallel(some_rows, &all, all.parts);
    } else {
        all.size = (n + WIDTH - 1) / WIDTH, all.parts = parts_for(work, 2 * n / LONG_PART);
        ta_parallel(some_panels, &all, all.parts);
    }
}

/* c = a b, for a of m by k and b of k by n. */
void ta_matmul(i64 m, i64 n, i64 k, const real *a, i64 a_row, i64 a_col, const real *b, i64 b_row,
               i64 b_col, real *c) {
    share(&(product){m, n, k, 1, &a, 0, a_row, a_col, &b, 0, b_row, b_col, 0, c, n, 1});
}

/* c = start + a[0] b[0] + a[1] b[1] + ..., for at most MOST_TERMS products. `start` may be null. */
void ta_matmul_sum(i64 terms, i64 m, i64 n, i64 k, const real *const *a, i64 a_row, i64 a_col,
                   const real *const *b, i64 b_row, i64 b_col, const real *start, real *c) {
    share(&(product){m, n, k, terms, a, 0, a_row, a_col, b, 0, b_row, b_col, start, c, n, 1});
}

/* The products of a stack of `outer` by `inner` matrices. */
void ta_matmul_stack(i64 outer, i64 inner, i64 m, i64 n, i64 k, const real *a, i64 a_outer,
                     i64 a_inner, i64 a_row, i64 a_col, const real *b, i64 b_outer, i64 b_inner,
                     i64 b_row, i64 b_col, real *c) {
    job all = {{m, n, k, 1, &a, 0, a_row, a_col, &b, 0, b_row, b_col, 0, c, n, 1},
               .size = outer * inner, .parts = 1,
               .inner = inner, a_outer, a_inner, b_outer, b_inner};
    const double work = cost(&all.whole) * all.size;
    if (work < LEAST_SHARED) return some_of_stack(&all, 0);
    if (all.size < 8 && work >= 4 * LEAST_SHARED * all.size) /* too few to deal out evenly */
        for (i64 at = 0; at < all.size; at++)
            ta_matmul(m, n, k, a + at / inner * a_outer + at % inner * a_inner, a_row, a_col,
                      b + at / inner * b_outer + at % inner * b_inner, b_row, b_col,
                      c + at * m * n);
    else
        ta_parallel(some_of_stack, &all, all.parts = least(parts_for(work, all.size), all.size));
}
