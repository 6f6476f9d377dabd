/* Attention and its adjoint, a head and a line of queries at a time.
 *
 * The lanes are queries, and the scores are a line for each key. So the softmax never crosses
 * lanes, the keys and values are read where they lie, and the weights stay in the cache. The
 * adjoint finds them again.
 *
 * A head is first done quickly: causal attention skips the keys that a whole line of queries cannot
 * see, and zero times infinity gets no care. Whatever that could change leaves a result that is not
 * finite, since the last line skips nothing. Such a head is done again with care. */

enum { MOST_KEYS = 2048, MOST_FEATURES = 256, DEPTH = 64 };

typedef struct { i64 stack[3], row, column; } Steps;

typedef struct {
    i64 stack[3], queries, keys, width, value_width, causal, is_large;
    double factor;
    Steps q, k, v, mask, g;
} Sizes;

typedef struct {
    Sizes s;
    const real *q, *k, *v, *mask, *g;
    real *out, *d_q, *d_k, *d_v;
} Problem;

typedef struct { i64 first, count, keys; } Block; /* a line of queries, and the keys it needs */

/* Write, or add, `count` lines of c = a b. A long sum goes in parts that stay in the cache. */
APART void product(i64 count, i64 depth, const real *a, i64 a_row, i64 a_column, const real *b,
                   real *c, i64 c_row, int adds) {
    for (i64 j = 0; j < depth; j += DEPTH) {
        Factor part = {.data = a + j * a_column, .row = a_row, .column = a_column};
        multiply(0, 0, count, least(DEPTH, depth - j), part, b + j * LINE, c, c_row, adds || j);
    }
}

INLINED void rescale(real *lines, i64 count, real factor) {
    for (i64 i = 0; i < count * PIECES; i++) ((vector *)lines)[i] *= factor;
}

/* Make a line of each feature of the block's rows of x. */
APART void load(Block at, i64 width, const real *x, const Steps *steps, real *lines) {
    if (at.count < LINE) clear(lines, width * LINE);
    move(width, at.count, x + at.first * steps->row, steps->column, steps->row, lines, LINE, 1);
}

/* If either is NaN, it gives y. */
INLINED vector larger(vector x, vector y) { return (vector)CHOOSE(x > y, x, y); }

/* Replace vectors x <= 0 by exp(x) times a power of two, so large that no result is
 * subnormal unless the weight is zero. It is the method of real.h, but several vectors take each
 * step together, since one alone would wait for its own results. */
INLINED void lifted_exp(vector x[4]) {
    const int is_single = sizeof(real) == 4, fraction = is_single ? 23 : 52;
    const int bias = is_single ? 127 + 40 : 1023 + 64, degree = is_single ? 7 : 13;
    const real ln2_high = is_single ? 0x1.62ep-1 : 0x1.62e42feep-1;
    const real ln2_low = is_single ? 0x1.0bfbe8p-15 : 0x1.a39ef35793c76p-33;
    const real rounder = ((i64)3 << (fraction - 1)) + bias, lowest = -bias * ln2_high;
    static const real inverse_factorials[] = {
        1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
        1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
    vector rounded[4], series[4];
    EACH(i, 4) x[i] = larger((vector){0} + lowest, x[i]);
    EACH(i, 4) rounded[i] = x[i] * (real)1.4426950408889634 + rounder;
    EACH(i, 4) x[i] = x[i] - (rounded[i] - rounder) * ln2_high - (rounded[i] - rounder) * ln2_low;
    EACH(i, 4) series[i] = (vector){0} + inverse_factorials[degree];
    EACH(step, degree) EACH(i, 4)
        series[i] = series[i] * x[i] + inverse_factorials[degree - 1 - step];
    EACH(i, 4) x[i] = series[i] * (vector)((integers)rounded[i] << fraction);
}

/* Turn lines of scores into weights. A query that sees no key gets zeros. */
APART void softmax(real *scores, i64 keys) {
    const vector lowest = (vector){0} - (real)__builtin_inf();
    vector peak[4], sum[4], *lines = (vector *)scores;
    i64 end = keys * PIECES;
    for (; end % 4; end++) lines[end] = lowest;
    EACH(i, 4) peak[i] = lowest, sum[i] = (vector){0};
    for (i64 j = 0; j < end; j += 4) EACH(i, 4) peak[i] = larger(lines[j + i], peak[i]);
    EACH(i, 4) peak[i % PIECES] = larger(peak[i], peak[i % PIECES]);
    EACH_PIECE(p) peak[p] = (vector)((peak[p] != lowest) & (integers)peak[p]);
    for (i64 j = 0; j < end; j += 4) {
        vector x[4];
        EACH(i, 4) x[i] = lines[j + i] - peak[i % PIECES];
        lifted_exp(x);
        EACH(i, 4) lines[j + i] = x[i], sum[i % PIECES] += x[i];
    }
    EACH_PIECE(p) sum[p] = 1 / (vector)CHOOSE(sum[p] == 0, (vector){0} + 1, sum[p]);
    for (i64 j = 0; j < end; j += 4) EACH(i, 4) lines[j + i] *= sum[i % PIECES];
}

/* Find the weights of a block. `features` and `spare` are scratch. */
APART void weigh(const Problem *p, Block at, real *weights, real *features, real *spare) {
    const Sizes *s = &p->s;
    load(at, s->width, p->q, &s->q, features);
    rescale(features, s->width, s->factor);
    product(at.keys, s->width, p->k, s->k.row, s->k.column, features, weights, LINE, 0);
    if (p->mask) {
        load(at, at.keys, p->mask, &s->mask, spare);
        for (i64 i = 0; i < at.keys * PIECES; i++) ((vector *)weights)[i] += ((vector *)spare)[i];
    }
    for (i64 key = at.first + 1; s->causal && key < at.keys; key++)
        EACH_PIECE(piece) {
            vector *x = (vector *)(weights + key * LINE) + piece;
            integers is_hidden = lane_numbers() < (real)(key - at.first - piece * LANES);
            *x = (vector)CHOOSE(is_hidden, (vector){0} - (real)__builtin_inf(), *x);
        }
    softmax(weights, at.keys);
}

/* Write the block's rows of `out`: `factor` times the sum of the rows of x, weighted by `lines`. */
APART void mix(Block at, i64 width, const real *lines, const real *x, const Steps *steps,
               real factor, real *out, real *features) {
    product(width, at.keys, x, steps->column, steps->row, lines, features, LINE, 0);
    if (factor != 1) rescale(features, width, factor);
    move(at.count, width, features, 1, LINE, out + at.first * width, width, 1);
}

/* Add to each key's row of `out` `factor` times the block's rows of x, weighted by `lines`. */
APART void spread(Block at, i64 width, const real *lines, const real *x, const Steps *steps,
                  real factor, real *out, real *spare) {
    real rows[LINE * LINE] ALIGNED;
    x += at.first * steps->row;
    for (i64 start = 0; start < width; start += LINE) {
        i64 count = least(LINE, width - start);
        if (count < LINE) clear(rows, LINE * LINE);
        move(at.count, count, x + start * steps->column, steps->row, steps->column, rows, LINE, 1);
        if (factor != 1) rescale(rows, at.count, factor);
        if (count == LINE) {
            product(at.keys, at.count, lines, LINE, 1, rows, out + start, width, 1);
            continue;
        }
        move(at.keys, count, out + start, width, 1, spare, LINE, 1);
        product(at.keys, at.count, lines, LINE, 1, rows, spare, LINE, 1);
        move(at.keys, count, spare, LINE, 1, out + start, width, 1);
    }
}

/* Add a block's share to the cotangents, given its weights. */
APART void pull_back(const Problem *p, Block at, int is_careful, real *weights, real *features,
                     real *scores) {
    const Sizes *s = &p->s;
    spread(at, s->value_width, weights, p->g, &s->g, 1, p->d_v, scores);
    load(at, s->value_width, p->g, &s->g, features);
    product(at.keys, s->value_width, p->v, s->v.row, s->v.column, features, scores, LINE, 0);
    if (is_careful) {
        real means[LINE] = {0};
        for (i64 i = 0; i < at.keys * LINE; i++)
            means[i % LINE] += NAMED(ta_scale)(scores[i], weights[i]);
        for (i64 i = 0; i < at.keys * LINE; i++)
            scores[i] = NAMED(ta_scale)(scores[i] - means[i % LINE], weights[i]);
    } else {
        vector mean[PIECES] = {0}, *lines = (vector *)scores;
        for (i64 j = 0; j < at.keys * PIECES; j += PIECES)
            EACH_PIECE(i) mean[i] += lines[j + i] * ((vector *)weights)[j + i];
        for (i64 j = 0; j < at.keys * PIECES; j += PIECES)
            EACH_PIECE(i) lines[j + i] = (lines[j + i] - mean[i]) * ((vector *)weights)[j + i];
    }
    mix(at, s->width, scores, p->k, &s->k, s->factor, p->d_q, features);
    spread(at, s->width, scores, p->q, &s->q, s->factor, p->d_k, weights);
}

/* Do a head, and return whether its results are finite. */
APART int attempt(const Problem *p, int is_careful) {
    const Sizes *s = &p->s;
    real weights[MOST_KEYS * LINE] ALIGNED, spare[MOST_KEYS * LINE] ALIGNED;
    real features[MOST_FEATURES * LINE] ALIGNED;
    if (p->g) clear(p->d_k, s->keys * s->width), clear(p->d_v, s->keys * s->value_width);
    for (i64 first = 0; first < s->queries; first += LINE) {
        Block at = {first, least(LINE, s->queries - first), s->keys};
        if (s->causal && !is_careful && first + LINE < s->queries)
            at.keys = least(first + LINE, s->keys);
        weigh(p, at, weights, features, spare);
        if (p->g)
            pull_back(p, at, is_careful, weights, features, spare);
        else
            mix(at, s->value_width, weights, p->v, &s->v, 1, p->out, features);
    }
    if (!p->g) return is_finite(p->out, s->queries * s->value_width);
    return is_finite(p->d_q, s->queries * s->width) && is_finite(p->d_k, s->keys * s->width) &&
           is_finite(p->d_v, s->keys * s->value_width);
}

static void attend(void *context, i64 head) {
    Problem p = *(Problem *)context;
    const Sizes *s = &p.s;
    for (i64 axis = 2, rest = head; axis >= 0; rest /= s->stack[axis--]) {
        i64 at = rest % s->stack[axis];
        p.q += at * s->q.stack[axis], p.k += at * s->k.stack[axis], p.v += at * s->v.stack[axis];
        if (p.mask) p.mask += at * s->mask.stack[axis];
        if (p.g) p.g += at * s->g.stack[axis];
    }
    if (p.g) {
        p.d_q += head * s->queries * s->width;
        p.d_k += head * s->keys * s->width, p.d_v += head * s->keys * s->value_width;
    } else {
        p.out += head * s->queries * s->value_width;
    }
    if (!attempt(&p, 0)) attempt(&p, 1);
}

APART void solve(Problem p, const i64 *sizes) {
    __builtin_memcpy(&p.s, sizes, sizeof p.s);
    share(p.s.is_large, attend, &p, p.s.stack[0] * p.s.stack[1] * p.s.stack[2]);
}

void ta_attention(const real *q, const real *k, const real *v, const real *maybe_mask, real *out,
                  const i64 *sizes) {
    solve((Problem){.q = q, .k = k, .v = v, .mask = maybe_mask, .out = out}, sizes);
}

void ta_attention_adjoint(const real *g, const real *unused_out, const real *q, const real *k,
                          const real *v, const real *maybe_mask, real *d_q, real *d_k, real *d_v,
                          const i64 *sizes) {
    solve((Problem){.q = q, .k = k, .v = v, .mask = maybe_mask, .g = g,
                    .d_q = d_q, .d_k = d_k, .d_v = d_v}, sizes);
}
