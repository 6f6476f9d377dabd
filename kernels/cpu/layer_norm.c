/* Layer and RMS norm, and their adjoint. A row is read from memory once, and then stays in the
 * cache for its few passes. The rows come in blocks, each with its own sums for the weight and the
 * bias, which are added in order at the end. */

enum { MOST_COLUMNS = 8192, BLOCK = 64 };

typedef struct { i64 row, column; } Steps;

typedef struct {
    i64 rows, columns, centred, is_large;
    double eps;
    Steps x, g;
    i64 weight, bias; /* their steps */
} Sizes;

typedef struct {
    Sizes s;
    const real *x, *g, *weight, *bias;
    real *out, *mean, *variance, *sums;
} Problem;

/* A row has at least LANES elements. Its last vector may overlap the one before, and FRESH zeroes
 * the lanes that were seen already. */
#define EACH_VECTOR(n) EACH_BLOCK(j, LANES, n)
#define AT(array) (*(vector *)((array) + j))
#define FRESH(x) ((vector)((integers)(x) & (lane_numbers() >= (real)(j_next - j))))

INLINED real total(vector x) {
    real half[LANES];
    *(vector *)half = x;
    EACH(step, __builtin_ctz(LANES)) EACH(i, LANES >> (step + 1))
        half[i] += half[i + (LANES >> (step + 1))];
    return half[0];
}

/* Return a row with no gaps: itself, or a copy. An absent one is all `fill`. */
APART const real *dense(const real *x, i64 count, i64 step, real fill, real *copy) {
    if (x && step == 1) return x;
    for (i64 j = 0; j < count; j++) copy[j] = x ? x[j * step] : fill;
    return copy;
}

/* Each stage is done for a few rows before the next, so that one row's sums need not be waited for.
 * Distances from the first element are summed, so that a large mean costs the sum no digits. */
static void normalise(void *context, i64 block) {
    const Problem *p = context;
    const Sizes s = p->s;
    const i64 n = s.columns, end = least(s.rows, (block + 1) * BLOCK);
    const i64 together = s.x.column == 1 ? 4 : 1;
    real copies[3][MOST_COLUMNS] ALIGNED;
    const real *weight = dense(p->weight, n, s.weight, 1, copies[0]);
    const real *bias = dense(p->bias, n, s.bias, -0.0, copies[1]);
    for (i64 first = block * BLOCK; first < end; first += together) {
        const real *start = dense(p->x + first * s.x.row, n, s.x.column, 0, copies[2]);
        i64 count = least(together, end - first);
        real *mean = p->mean + first, *variance = p->variance + first;
        for (i64 i = 0; i < count; i++) {
            const real *x = start + i * s.x.row;
            vector sum = {0};
            if (s.centred) EACH_VECTOR(n) sum += FRESH(AT(x) - x[0]);
            mean[i] = s.centred ? x[0] + total(sum) / n : 0;
        }
        for (i64 i = 0; i < count; i++) {
            const real *x = start + i * s.x.row, centre = mean[i];
            vector sum = {0};
            EACH_VECTOR(n) {
                vector deviation = FRESH(AT(x) - centre);
                sum += deviation * deviation;
            }
            variance[i] = total(sum) / n;
        }
        for (i64 i = 0; i < count; i++) {
            const real *x = start + i * s.x.row, centre = mean[i];
            real factor = 1 / NAMED(sqrt)(variance[i] + (real)s.eps);
            real *out = p->out + (first + i) * n;
            EACH_VECTOR(n) AT(out) = (AT(x) - centre) * factor * AT(weight) + AT(bias);
        }
    }
}

/* The adjoint of a row in which zero times anything must be zero. */
APART void pull_back_with_care(const Sizes *s, const real *g, const real *x, const real *weight,
                               real mean, real factor, real *out, real *sums) {
    const i64 n = s->columns;
    real level = 0, along = 0;
    for (i64 j = 0; j < n; j++) {
        real standard = (x[j] - mean) * factor;
        level += out[j] = NAMED(ta_scale)(g[j], weight[j]);
        along += NAMED(ta_scale)(out[j], standard);
        sums[j] += NAMED(ta_scale)(g[j], standard), sums[n + j] += g[j];
    }
    for (i64 j = 0; j < n; j++) {
        real rest = s->centred ? out[j] - level / n : out[j];
        out[j] = NAMED(ta_scale)(rest - NAMED(ta_scale)((x[j] - mean) * factor, along / n), factor);
    }
}

static void pull_back(void *context, i64 block) {
    const Problem *p = context;
    const Sizes s = p->s;
    const i64 n = s.columns;
    real copies[3][MOST_COLUMNS] ALIGNED, *of_weight = p->sums + block * 2 * n;
    const real *weight = dense(p->weight, n, s.weight, 1, copies[0]);
    clear(of_weight, 2 * n);
    for (i64 i = block * BLOCK; i < least(s.rows, (block + 1) * BLOCK); i++) {
        const real *x = dense(p->x + i * s.x.row, n, s.x.column, 0, copies[1]);
        const real *g = dense(p->g + i * s.g.row, n, s.g.column, 0, copies[2]);
        real mean = p->mean[i], factor = 1 / NAMED(sqrt)(p->variance[i] + (real)s.eps);
        real *out = p->out + i * n, *of_bias = of_weight + n;
        vector levels = {0}, alongs = {0};
        EACH_VECTOR(n) {
            vector part = FRESH(AT(g) * AT(weight));
            levels += part, alongs += part * (AT(x) - mean);
        }
        real level = s.centred ? total(levels) / n : 0, along = total(alongs) * factor / n;
        if (along * factor * 0 != 0) {
            pull_back_with_care(&s, g, x, weight, mean, factor, out, of_weight);
            continue;
        }
        EACH_VECTOR(n) {
            vector standard = (AT(x) - mean) * factor, cotangent = AT(g);
            AT(out) = (cotangent * AT(weight) - level - standard * along) * factor;
            AT(of_weight) += FRESH(cotangent) * standard, AT(of_bias) += FRESH(cotangent);
        }
    }
}

void ta_layer_norm(const real *x, const real *maybe_weight, const real *maybe_bias, real *out,
                   real *mean, real *variance, const i64 *sizes) {
    Problem p = {.x = x, .weight = maybe_weight, .bias = maybe_bias, .out = out, .mean = mean,
                 .variance = variance};
    __builtin_memcpy(&p.s, sizes, sizeof p.s);
    share(p.s.is_large, normalise, &p, pieces(p.s.rows, BLOCK));
}

/* Without a weight, the last two results are empty. */
void ta_layer_norm_adjoint(const real *g, const real *x, real *mean, real *variance,
                           const real *maybe_weight, real *d_x, real *d_weight, real *d_bias,
                           real *scratch, const i64 *sizes) {
    Problem p = {.x = x, .g = g, .weight = maybe_weight, .out = d_x, .mean = mean,
                 .variance = variance, .sums = scratch};
    __builtin_memcpy(&p.s, sizes, sizeof p.s);
    i64 blocks = pieces(p.s.rows, BLOCK), n = p.s.columns;
    share(p.s.is_large, pull_back, &p, blocks);
    if (!maybe_weight) return;
    for (i64 gap = 1; gap < blocks; gap *= 2) /* pairwise, to keep the digits of a long sum */
        for (i64 block = 0; block + gap < blocks; block += 2 * gap) {
            real *sums = scratch + block * 2 * n;
            EACH_VECTOR(2 * n) AT(sums) += FRESH(AT(sums + gap * 2 * n));
        }
    __builtin_memcpy(d_weight, scratch, n * sizeof(real));
    __builtin_memcpy(d_bias, scratch + n, n * sizeof(real));
}
