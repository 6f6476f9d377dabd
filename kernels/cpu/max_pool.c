/* Max pooling and its adjoint. The lanes of a line are channels or images, so that windows of any
 * size and stride are compared on whole vectors. Of equal elements the first wins, and of NaNs the
 * last. */

enum { MOST_LINES = 4096, MOST_WINDOWS = 256 };

typedef struct { i64 size, windows, kernel, stride, padding, dilation; } Axis;

typedef struct {
    i64 images, channels; /* lanes are channels, so evenly spaced images count as channels too */
    i64 image, channel, row, column; /* steps through the first operand */
    Axis down, across;
    i64 band, chunk; /* the rows and columns of windows in a patch */
    i64 parts;
} Sizes;

typedef struct {
    Sizes s;
    const real *x;
    real *out;
    i64 *indices;
} Problem;

typedef struct { i64 first, end; } Span;

/* Return what `count` windows cover of the axis. */
INLINED Span cover(const Axis *axis, i64 window, i64 count) {
    i64 first = window * axis->stride - axis->padding;
    i64 last = first + (count - 1) * axis->stride + (axis->kernel - 1) * axis->dilation;
    return (Span){most(first, 0), least(last + 1, axis->size)};
}

/* Return the places of a window's taps that lie within the axis. There is at least one. */
INLINED Span taps_of(const Axis *axis, i64 window) {
    i64 first = window * axis->stride - axis->padding;
    while (first < 0) first += axis->dilation;
    return (Span){first, cover(axis, window, 1).end};
}

/* Find the winners of a row of windows. `lines` holds the input from `corner` on, `width` a row. */
INLINED void compete(const Sizes *s, Span rows, const Span *spans, i64 count, const real *lines,
                     i64 corner, i64 width, vector *best, integers *winners) {
    const i64 down = s->down.dilation, across = s->across.dilation, size = s->across.size;
    for (i64 w = 0; w < count; w++, best += PIECES, winners += PIECES) {
        vector value[PIECES];
        integers winner[PIECES];
        integers start = (integers){0} + (integer)(rows.first * size + spans[w].first);
        EACH_PIECE(p) value[p] = (vector){0} - (real)__builtin_inf(), winner[p] = start;
        for (i64 i = rows.first; i < rows.end; i += down, start += (integer)(down * size)) {
            integers index = start;
            for (i64 j = spans[w].first; j < spans[w].end; j += across, index += (integer)across)
                EACH_PIECE(p) {
                    vector x = ((vector *)(lines + (i * width + j - corner) * LINE))[p];
                    integers wins = (x > value[p]) | (x != x);
                    value[p] = (vector)CHOOSE(wins, x, value[p]);
                    winner[p] = CHOOSE(wins, index, winner[p]);
                }
        }
        EACH_PIECE(p) best[p] = value[p], winners[p] = winner[p];
    }
}

/* Do the windows of a patch, in `lanes` planes. They are whole rows, or part of one. */
APART void pool_patch(const Sizes *s, i64 top, i64 left, i64 lanes, const real *x, real *out,
                      i64 *indices) {
    real lines[MOST_LINES * LINE] ALIGNED;
    vector best[MOST_WINDOWS * PIECES] ALIGNED;
    integers winners[MOST_WINDOWS * PIECES] ALIGNED;
    integer turned[MOST_WINDOWS * LINE];
    Span spans[MOST_WINDOWS];
    i64 high = least(s->band, s->down.windows - top);
    i64 wide = least(s->chunk, s->across.windows - left);
    Span rows = cover(&s->down, top, high), columns = cover(&s->across, left, wide);
    i64 height = rows.end - rows.first, width = columns.end - columns.first, count = high * wide;

    if (lanes < LINE) clear(lines, height * width * LINE);
    x += rows.first * s->row + columns.first * s->column;
    i64 merged = s->row == width * s->column ? height : 1;
    for (i64 i = 0; i < height; i += merged)
        move(merged * width, lanes, x + i * s->row, s->column, s->channel, lines + i * width * LINE,
             LINE, 1);

    i64 corner = rows.first * width + columns.first;
    for (i64 w = 0; w < wide; w++) spans[w] = taps_of(&s->across, left + w);
    for (i64 i = 0; i < high; i++)
        compete(s, taps_of(&s->down, top + i), spans, wide, lines, corner, width,
                best + i * wide * PIECES, winners + i * wide * PIECES);

    i64 area = s->down.windows * s->across.windows, at = top * s->across.windows + left;
    move(lanes, count, (real *)best, 1, LINE, out + at, area, 1);
    move(lanes, count, (real *)winners, 1, LINE, (real *)turned, count, 1);
    for (i64 lane = 0; lane < lanes; lane++, at += area)
#pragma omp simd
        for (i64 w = 0; w < count; w++) indices[at + w] = turned[lane * count + w];
}

static void pool(void *context, i64 part) {
    const Problem *p = context;
    const Sizes *s = &p->s;
    i64 blocks = pieces(s->channels, LINE), all = s->images * blocks;
    for (i64 number = all * part / s->parts; number < all * (part + 1) / s->parts; number++) {
        i64 image = number / blocks, channel = number % blocks * LINE;
        i64 at = (image * s->channels + channel) * s->down.windows * s->across.windows;
        for (i64 top = 0; top < s->down.windows; top += s->band)
            for (i64 left = 0; left < s->across.windows; left += s->chunk)
                pool_patch(s, top, left, least(LINE, s->channels - channel),
                           p->x + image * s->image + channel * s->channel, p->out + at,
                           p->indices + at);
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
