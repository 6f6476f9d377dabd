/* Direct convolution and the gradient of its weight. The input's gradient is a convolution too.
 *
 * A patch of the input, with its padding, is copied to the stack. Tap t of window w lies there at
 * an offset for t plus one for w, so two short tables stand for the matrix of columns, which is
 * never built. The result is that matrix times the weight, and the weight's gradient is its
 * transpose times the cotangent: the same loop, with the tables exchanged.
 *
 * The lanes of a line are output channels. Where a group has few of those, as in a depthwise layer,
 * they are groups or images, and the patch holds lines too. The caller chooses, and divides the
 * work by the shapes alone. x is the input, w the weight, and y the result or its cotangent. */

enum { PATCH_BYTES = 1 << 18, MOST_TAPS = 8192, MOST_WINDOWS = 256 };
enum { IMAGES, GROUPS, OUTPUTS };

typedef struct { i64 size, x, w, y; } Run; /* a count, and its step through each array */

typedef struct {
    i64 size, windows, kernel, stride, padding, dilation;
    i64 patch; /* windows in a patch */
    i64 x, w, y;
} Axis;

typedef struct {
    Run images, groups, outputs; /* that `along` which the lanes lie counts in lines */
    Run lanes, inputs;
    Axis down, across;
    i64 along, plane; /* elements or lines from one channel of a patch to the next */
    i64 slices, chunks, is_large; /* shares of the patches, and of the outputs */
    i64 w_start, y_start, skips_padding;
} Sizes;

typedef struct {
    Sizes s;
    real *x, *w, *y;
    real *panels; /* the weight, or each slice's gradient of it: by group, output, tap and lane */
    i64 taps;
    int finds_weight, is_careful;
} Problem;

typedef struct { i64 top, left, rows, columns; } Patch; /* in windows */

INLINED i64 reach(const Axis *axis, i64 windows) {
    return (windows - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

INLINED i64 lanes_at(const Sizes *s, i64 image, i64 group, i64 output) {
    i64 line = s->along == IMAGES ? image : s->along == GROUPS ? group : output;
    return least(LINE, s->lanes.size - LINE * line);
}

APART void by_numbers(i64 count, i64 depth, Factor a, const real *b, real *c, int adds) {
    multiply(1, 0, count, depth, a, b, c, LINE, adds);
}

APART void by_lines(i64 count, i64 depth, Factor a, const real *b, real *c, int adds) {
    multiply(1, 1, count, depth, a, b, c, LINE, adds);
}

/* List the offsets of a grid, and return the end of the list. */
APART i64 *list(i64 *table, i64 start, i64 rows, i64 row, i64 columns, i64 column) {
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < columns; j++) *table++ = start + i * row + j * column;
    return table;
}

/* Copy what the windows of a patch cover, with zeros for the padding and the unused lanes. */
APART void load_patch(const Sizes *s, Patch at, i64 lanes, const real *x, real *patch) {
    const Axis *down = &s->down, *across = &s->across;
    i64 unit = s->along == OUTPUTS ? 1 : LINE, width = reach(across, across->patch);
    i64 top = at.top * down->stride - down->padding, bottom = top + reach(down, at.rows);
    i64 left = at.left * across->stride - across->padding, right = left + reach(across, at.columns);
    if (top < 0 || left < 0 || bottom > down->size || right > across->size || lanes < unit)
        clear(patch, s->inputs.size * s->plane * unit);
    i64 rows = least(bottom, down->size) - most(top, 0);
    i64 columns = least(right, across->size) - most(left, 0);
    if (rows <= 0 || columns <= 0) return;
    x += most(top, 0) * down->x + most(left, 0) * across->x;
    patch += (most(-top, 0) * width + most(-left, 0)) * unit;
    if (columns == width && down->x == columns * across->x) columns *= rows, rows = 1;
    for (i64 input = 0; input < s->inputs.size; input++) {
        const real *from = x + input * s->inputs.x;
        real *to = patch + input * s->plane * unit;
        if (unit == 1) move(rows, columns, from, down->x, across->x, to, width, 1);
        for (i64 i = 0; unit > 1 && i < rows; i++, from += down->x, to += width * LINE)
            move(columns, lanes, from, across->x, s->lanes.x, to, LINE, 1);
    }
}

/* Copy between y and a line for each window of a patch. */
APART void exchange(const Sizes *s, Patch at, i64 lanes, real *y, real *lines, int loads) {
    y += at.top * s->down.y + at.left * s->across.y;
    if (s->down.y == at.columns * s->across.y) at.columns *= at.rows, at.rows = 1;
    if (loads && lanes < LINE) clear(lines, at.rows * at.columns * LINE);
    for (i64 i = 0; i < at.rows; i++, y += s->down.y, lines += at.columns * LINE)
        if (loads)
            move(at.columns, lanes, y, s->across.y, s->lanes.y, lines, LINE, 1);
        else
            move(lanes, at.columns, lines, 1, LINE, y, s->lanes.y, s->across.y);
}

INLINED int is_inside(const Axis *axis, i64 window, i64 tap) {
    i64 place = window * axis->stride + tap * axis->dilation - axis->padding;
    return 0 <= place && place < axis->size;
}

/* The input's gradient has no terms for the padding, which a weight that is not finite can tell. */
APART void by_taps_inside(const Problem *p, Patch at, Factor a, const real *panel, real *lines) {
    const Axis *down = &p->s.down, *across = &p->s.across;
    clear(lines, at.rows * at.columns * LINE);
    for (i64 window = 0; window < at.rows * at.columns; window++)
        for (i64 tap = 0, row = at.top + window / at.columns; tap < p->taps; tap++)
            if (is_inside(down, row, tap / across->kernel % down->kernel) &&
                is_inside(across, at.left + window % at.columns, tap % across->kernel))
                (p->s.along == OUTPUTS ? by_numbers : by_lines)(
                    1, 1, (Factor){a.data, a.rows + window, a.columns + tap}, panel + tap * LINE,
                    lines + window * LINE, 1);
}

/* Do one slice of the patches, for one group and one chunk of its outputs. */
static void sweep(void *context, i64 part) {
    const Problem *p = context;
    const Sizes *s = &p->s;
    const Axis *down = &s->down, *across = &s->across;
    real patch[PATCH_BYTES / sizeof(real)] ALIGNED, lines[MOST_WINDOWS * LINE] ALIGNED;
    i64 taps[MOST_TAPS], windows[MOST_WINDOWS], listed = 0;
    i64 chunk = part % s->chunks, group = part / s->chunks % s->groups.size;
    i64 slice = part / s->chunks / s->groups.size;
    i64 unit = s->along == OUTPUTS ? 1 : LINE, row = reach(across, across->patch) * unit;
    __auto_type product = unit == 1 ? by_numbers : by_lines;
    for (i64 input = 0, *end = taps; input < s->inputs.size; input++)
        end = list(end, input * s->plane * unit, down->kernel, down->dilation * row,
                   across->kernel, across->dilation * unit);

    i64 wide = pieces(across->windows, across->patch), high = pieces(down->windows, down->patch);
    i64 all = s->images.size * high * wide, first = all * slice / s->slices;
    i64 first_panel = (p->finds_weight * slice * s->groups.size + group) * s->outputs.size;
    for (i64 number = first; number < all * (slice + 1) / s->slices; number++) {
        i64 image = number / wide / high;
        Patch at = {number / wide % high * down->patch, number % wide * across->patch};
        at.rows = least(down->patch, down->windows - at.top);
        at.columns = least(across->patch, across->windows - at.left);
        if (listed != at.columns)
            list(windows, 0, down->patch, down->stride * row, listed = at.columns,
                 across->stride * unit);
        const real *x = p->x + image * s->images.x + group * s->groups.x;
        if (p->taps) load_patch(s, at, lanes_at(s, image, group, 0), x, patch);

        i64 count = at.rows * at.columns, end = s->outputs.size * (chunk + 1) / s->chunks;
        for (i64 output = s->outputs.size * chunk / s->chunks; output < end; output++) {
            real *panel = p->panels + (first_panel + output) * p->taps * LINE;
            real *y = p->y + image * s->images.y + group * s->groups.y + output * s->outputs.y;
            i64 lanes = lanes_at(s, image, group, output);
            if (p->finds_weight) {
                exchange(s, at, lanes, y, lines, 1);
                product(p->taps, count, (Factor){patch, taps, windows}, lines, panel,
                        number > first);
                continue;
            }
            if (p->is_careful)
                by_taps_inside(p, at, (Factor){patch, windows, taps}, panel, lines);
            else
                product(count, p->taps, (Factor){patch, windows, taps}, panel, lines, 0);
            exchange(s, at, lanes, y, lines, 0);
        }
    }
}

/* Fill one panel from the weight, or add up its slices into the weight's gradient. */
static void convert_panel(void *context, i64 number) {
    Problem *p = context;
    const Sizes *s = &p->s;
    i64 group = number / s->outputs.size, output = number % s->outputs.size, size = p->taps * LINE;
    i64 lanes = lanes_at(s, 0, group, output), kernel = s->across.kernel, rows = s->down.kernel;
    real *panel = p->panels + number * size, *lines = panel;
    real *w = p->w + group * s->groups.w + output * s->outputs.w;
    if (p->finds_weight) {
        for (i64 slice = 1; slice < s->slices; slice++) {
            const real *other = panel + slice * s->groups.size * s->outputs.size * size;
            for (i64 i = 0; i < size; i += LANES) *(vector *)(panel + i) += *(vector *)(other + i);
        }
        for (; s->along == IMAGES && lanes > 1; lanes--)
            for (i64 i = 0; i < size; i += LINE) panel[i] += panel[i + lanes - 1];
        move(lanes, p->taps, panel, 1, LINE, w, s->lanes.w, 1);
        return;
    }
    if (lanes < LINE) clear(panel, size);
    i64 inputs = s->inputs.size, step = kernel == 1 ? s->down.w : s->across.w;
    if (s->down.w == kernel * step) kernel *= rows, rows = 1; /* merge axes, for fewer moves */
    if (kernel * rows == 1) step = s->inputs.w;
    if (rows == 1 && s->inputs.w == kernel * step) kernel *= inputs, inputs = 1;
    for (i64 input = 0; input < inputs; input++)
        for (i64 i = 0; i < rows; i++, lines += kernel * LINE)
            move(kernel, lanes, w + input * s->inputs.w + i * s->down.w, step, s->lanes.w, lines,
                 LINE, 1);
    if (s->skips_padding && !is_finite(panel, size))
        __atomic_store_n(&p->is_careful, 1, __ATOMIC_RELAXED);
}

APART void solve(Problem p, const i64 *sizes) {
    const Sizes *s = __builtin_memcpy(&p.s, sizes, sizeof p.s);
    p.w += s->w_start, p.y += s->y_start;
    p.taps = s->inputs.size * s->down.kernel * s->across.kernel;
    i64 panels = s->groups.size * s->outputs.size;
    if (!p.finds_weight && p.taps) share(s->is_large, convert_panel, &p, panels);
    share(s->is_large, sweep, &p, s->slices * s->groups.size * s->chunks);
    if (p.finds_weight) share(s->is_large, convert_panel, &p, panels);
}

void ta_convolve(real *x, real *w, real *y, real *scratch, const i64 *sizes) {
    solve((Problem){.x = x, .w = w, .y = y, .panels = scratch}, sizes);
}

void ta_convolve_to_weight(real *y, real *x, real *w, real *scratch, const i64 *sizes) {
    solve((Problem){.x = x, .w = w, .y = y, .panels = scratch, .finds_weight = 1}, sizes);
}
