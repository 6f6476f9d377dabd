/* Max pooling and its adjoint. The lanes of a line are channels or images, so that windows of any
 * size and stride are compared on whole vectors. Of equal elements the first wins, and of NaNs the
 * last. */

enum { MOST_COLUMNS = 1024, MOST_WINDOWS = 256 };

typedef struct { i64 size, windows, kernel, stride, padding, dilation; } Axis;

typedef struct {
    i64 images, channels; /* lanes are channels, so evenly spaced images count as channels too */
    i64 image, channel, row, column; /* steps through the first operand */
    Axis down, across;
    i64 chunk, parts; /* the windows of a row that are done at a time; shares of the planes */
} Sizes;

typedef struct {
    Sizes s;
    const real *x;
    real *out;
    i64 *indices;
} Problem;

typedef struct { i64 first, end; } Span;

/* Return the places of a window's taps that lie within the axis. There is at least one. */
INLINED Span span_of(const Axis *axis, i64 window) {
    i64 first = window * axis->stride - axis->padding;
    i64 end = least(first + (axis->kernel - 1) * axis->dilation + 1, axis->size);
    while (first < 0) first += axis->dilation;
    return (Span){first, end};
}

/* Let one row of the input, from its column `left` on, compete in `count` windows. */
INLINED void compete(const Span *spans, i64 count, i64 dilation, const real *lines, i64 left,
                       i64 row_start, int is_first, vector *best, integers *winners) {
    for (i64 w = 0; w < count; w++, best += PIECES, winners += PIECES) {
        vector value[PIECES];
        integers winner[PIECES], index = (integers){0} + (integer)(row_start + spans[w].first);
        const real *line = lines + (spans[w].first - left) * LINE;
        const real *end = lines + (spans[w].end - left) * LINE;
        if (is_first) {
            EACH_PIECE(p) value[p] = ((vector *)line)[p], winner[p] = index;
            line += dilation * LINE, index += (integer)dilation;
        } else {
            EACH_PIECE(p) value[p] = best[p], winner[p] = winners[p];
        }
        for (; line < end; line += dilation * LINE, index += (integer)dilation)
            EACH_PIECE(p) {
                vector x = ((vector *)line)[p];
                integers wins = (x > value[p]) | (x != x);
                value[p] = (vector)CHOOSE(wins, x, value[p]);
                winner[p] = CHOOSE(wins, index, winner[p]);
            }
        EACH_PIECE(p) best[p] = value[p], winners[p] = winner[p];
    }
}

static void pool(void *context, i64 part) {
    const Problem *p = context;
    const Sizes s = p->s;
    real lines[MOST_COLUMNS * LINE] ALIGNED;
    vector best[MOST_WINDOWS * PIECES] ALIGNED;
    integers winners[MOST_WINDOWS * PIECES] ALIGNED;
    integer turned[MOST_WINDOWS * LINE];
    Span spans[MOST_WINDOWS];
    i64 blocks = pieces(s.channels, LINE), all = s.images * blocks;
    i64 area = s.down.windows * s.across.windows;
    /* Short rows of windows are gathered, so that they are turned and stored in long runs. */
    i64 band = s.chunk == s.across.windows ? MOST_WINDOWS / s.chunk : 1;
    for (i64 start = 0; start < s.across.windows; start += s.chunk) {
        i64 count = least(s.chunk, s.across.windows - start);
        for (i64 w = 0; w < count; w++) spans[w] = span_of(&s.across, start + w);
        i64 left = most(start * s.across.stride - s.across.padding, 0);
        i64 columns = spans[count - 1].end - left;
        clear(lines, columns * LINE);
        for (i64 number = all * part / s.parts; number < all * (part + 1) / s.parts; number++) {
            i64 image = number / blocks, channel = number % blocks * LINE;
            i64 lanes = least(LINE, s.channels - channel);
            const real *x = p->x + image * s.image + channel * s.channel + left * s.column;
            for (i64 top = 0; top < s.down.windows; top += band) {
                i64 held = 0;
                for (i64 i = top; i < least(top + band, s.down.windows); i++, held += count) {
                    Span rows = span_of(&s.down, i);
                    for (i64 row = rows.first; row < rows.end; row += s.down.dilation) {
                        move(columns, lanes, x + row * s.row, s.column, s.channel, lines, LINE, 1);
                        compete(spans, count, s.across.dilation, lines, left, row * s.across.size,
                                row == rows.first, best + held * PIECES, winners + held * PIECES);
                    }
                }
                i64 at = (image * s.channels + channel) * area + top * s.across.windows + start;
                move(lanes, held, (real *)best, 1, LINE, p->out + at, area, 1);
                move(lanes, held, (real *)winners, 1, LINE, (real *)turned, held, 1);
                for (i64 lane = 0; lane < lanes; lane++) {
                    i64 *to = p->indices + at + lane * area;
#pragma omp simd
                    for (i64 w = 0; w < held; w++) to[w] = turned[lane * held + w];
                }
            }
        }
    }
}

static void unpool(void *context, i64 part) {
    const Problem *p = context;
    const Sizes s = p->s;
    i64 all = s.images * s.channels, area = s.down.size * s.across.size;
    i64 rows = s.down.windows, columns = s.across.windows, windows = rows * columns;
    if (s.row == columns * s.column) columns = windows, rows = 1;
    for (i64 plane = all * part / s.parts; plane < all * (part + 1) / s.parts; plane++) {
        const real *g = p->x + plane / s.channels * s.image + plane % s.channels * s.channel;
        const i64 *indices = p->indices + plane * windows;
        real *out = p->out + plane * area;
        clear(out, area);
        for (i64 i = 0; i < rows; i++, g += s.row, indices += columns)
#pragma GCC unroll 4
            for (i64 j = 0; j < columns; j++) out[indices[j]] += g[j * s.column];
    }
}

void ta_max_pool(const real *x, real *out, i64 *indices, const i64 *sizes) {
    Problem p = {.x = x, .out = out, .indices = indices};
    __builtin_memcpy(&p.s, sizes, sizeof p.s);
    share(1, pool, &p, p.s.parts);
}

/* `indices` is in C order, as `ta_max_pool` left it. */
void ta_max_pool_adjoint(const real *g, i64 *indices, real *out, const i64 *sizes) {
    Problem p = {.x = g, .out = out, .indices = indices};
    __builtin_memcpy(&p.s, sizes, sizeof p.s);
    share(1, unpool, &p, p.s.parts);
}
