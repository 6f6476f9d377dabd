/* What convolution, pooling, attention and norms share: work on lines of 64 bytes.
 *
 * A line holds one element of each of LINE independent problems: channels, images or queries. The
 * loops over taps or keys then run on whole vectors, whatever their strides, and no sum crosses
 * lanes. `move` turns operands into lines and back. A line is as long on every processor, so the
 * callers can size their scratch without knowing which this is. */

enum { LINE = 64 / sizeof(real), PIECES = LINE / LANES };

/* The two heights of a tile, in lines. The taller fills most of the registers. */
#if defined(__aarch64__)
enum { TALL = 6, SHORT = 4 };
#else
enum { TALL = PIECES == 1 ? 8 : 12 / PIECES, SHORT = TALL - TALL / 3 };
#endif

typedef __typeof__(((vector){0} < (vector){0})[0]) __attribute__((may_alias)) integer;
typedef integer integers __attribute__((vector_size(VECTOR_BYTES), may_alias));

#define ALIGNED __attribute__((aligned(64)))
#define EACH_PIECE(piece) EACH(piece, PIECES)
#define CHOOSE(mask, x, y) (((mask) & (integers)(x)) | (~(mask) & (integers)(y)))

INLINED i64 most(i64 x, i64 y) { return x > y ? x : y; }
INLINED i64 pieces(i64 total, i64 piece) { return (total + piece - 1) / piece; }
INLINED void clear(real *x, i64 count) { __builtin_memset(x, 0, count * sizeof(real)); }

INLINED vector lane_numbers(void) {
    static const real numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(vector *)numbers;
}

/* Run all parts of a task, on several threads if the work `is_large`. */
APART void share(i64 is_large, ta_task *task, void *context, i64 parts) {
    if (is_large && parts > 1)
        ta_parallel(task, context, parts);
    else
        for (i64 part = 0; part < parts; part++) task(context, part);
}

APART int is_finite(const real *x, i64 count) {
    integers found = {0};
    i64 i = 0, any = 0;
    for (; i + LANES <= count; i += LANES) found |= *(vector *)(x + i) * 0 != 0;
    for (; i < count; i++) any |= x[i] * 0 != 0;
    for (int lane = 0; lane < LANES; lane++) any |= found[lane];
    return !any;
}

/* Counts in blocks of `size` up to `total`, which is no less. The last block may overlap. */
#define EACH_BLOCK(at, size, total)                                                    \
    for (i64 at = 0, at##_next = 0; at##_next < (total);                               \
         at##_next += (size), at = least(at##_next, (total) - (size)))

/* Transpose a strip of 4 by `length`, which moves on by a `step` on either side. */
INLINED void turn_strip(i64 length, const real *from, i64 from_row, i64 from_step,
                        real *to, i64 to_row, i64 to_step) {
    for (i64 left = length;;) {
        quad block[4];
        EACH(n, 4) block[n] = *(quad *)(from + n * from_row);
        turn(block);
        EACH(n, 4) *(quad *)(to + n * to_row) = block[n];
        if (__builtin_expect((left -= 4) < 4, 0)) { /* the last block may overlap */
            if (left == 0) return;
            from -= (4 - left) * from_step, to -= (4 - left) * to_step, left = 4;
        }
        from += 4 * from_step, to += 4 * to_step;
    }
}

/* Copy a matrix. Each side has a step from row to row, and one from column to column. */
APART void move(i64 rows, i64 columns, const real *from, i64 from_row, i64 from_column,
                real *to, i64 to_row, i64 to_column) {
    if (to_column != 1 && to_row == 1) {
        move(columns, rows, from, from_column, from_row, to, to_column, 1);
    } else if (to_column == 1 && from_column == 1 && columns >= LANES) {
        for (; rows > 0; rows--, from += from_row, to += to_row)
            EACH_BLOCK(j, LANES, columns) *(vector *)(to + j) = *(vector *)(from + j);
    } else if (to_column == 1 && from_column == 1 && columns >= 4) {
        for (; rows > 0; rows--, from += from_row, to += to_row)
            EACH_BLOCK(j, 4, columns) *(quad *)(to + j) = *(quad *)(from + j);
    } else if (to_column == 1 && from_row == 1 && columns >= 4 && rows >= 4) {
        /* Four far rows are followed at a time, since all may fall in one set of the cache. */
        if (from_column > to_row)
            EACH_BLOCK(j, 4, columns)
                turn_strip(rows, from + j * from_column, from_column, 1, to + j, to_row, to_row);
        else
            EACH_BLOCK(i, 4, rows)
                turn_strip(columns, from + i, from_column, from_column, to + i * to_row, to_row, 1);
    } else {
        for (; rows > 0; rows--, from += from_row, to += to_row)
            for (i64 j = 0; j < columns; j++) to[j * to_column] = from[j * from_column];
    }
}

/* A matrix whose element (i, j) lies at a row's offset plus a column's. With `has_tables` those
 * are listed, and otherwise they are multiples of two steps. With `has_lines` each element is a
 * line, and otherwise a number that serves all lanes. */
typedef struct {
    const real *data;
    const i64 *rows, *columns;
    i64 row, column;
} Factor;

/* Do lines `first` to `first + height` of `multiply`, in registers. Those beyond `count` repeat the
 * last one, and are dropped. */
INLINED void tile_of_lines(const int height, const int has_tables, const int has_lines, i64 first,
                    i64 count, i64 depth, Factor a, const real *b, real *c, i64 c_row, int adds) {
    const real *rows[TALL];
    vector sums[TALL][PIECES];
    EACH(i, height) {
        i64 row = height == TALL ? first + i : least(first + i, count - 1);
        rows[i] = a.data + (has_tables ? a.rows[row] : row * a.row);
        __asm__("" : "+r"(rows[i])); /* or gcc adds the three offsets anew for each load */
        EACH_PIECE(p) sums[i][p] = (vector){0};
    }
    for (i64 j = 0; j < depth; j++, b += LINE) {
        i64 column = has_tables ? a.columns[j] : j * a.column;
        vector line[PIECES];
        EACH_PIECE(p) line[p] = ((vector *)b)[p];
        EACH(i, height) {
            const real *x = rows[i] + column;
            EACH_PIECE(p) sums[i][p] += has_lines ? ((vector *)x)[p] * line[p] : *x * line[p];
        }
    }
    EACH(i, height) {
        if (height != TALL && first + i >= count) break;
        vector *to = (vector *)(c + (first + i) * c_row);
        if (adds) EACH_PIECE(p) sums[i][p] += to[p];
        EACH_PIECE(p) to[p] = sums[i][p];
    }
}

/* Write, or add, to each of `count` lines of c the sum over j of a(i, j) times line j of b. */
INLINED void multiply(const int has_tables, const int has_lines, i64 count, i64 depth, Factor a,
                        const real *b, real *c, i64 c_row, int adds) {
    i64 i = 0;
    for (; count - i > 2 * SHORT || count - i == TALL; i += TALL)
        tile_of_lines(TALL, has_tables, has_lines, i, count, depth, a, b, c, c_row, adds);
    for (; i < count; i += SHORT)
        tile_of_lines(SHORT, has_tables, has_lines, i, count, depth, a, b, c, c_row, adds);
}
