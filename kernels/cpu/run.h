/* Walks a plan. It follows the generated kernels and their list, ta_kernels.
 *
 * A loop in Python records the same few kernels many times, so a plan is data: each kernel is
 * compiled once, and a table says which runs next, and on what. Each step has a row:
 *
 *     its kernel; (array, byte offset) for each operand; any sizes that the kernel leaves open.
 *
 * A band, which band.h describes, takes one row for all of its steps, and begins with -2.
 * The table ends with -1. The caller keeps the arrays alive, so no interpreter lock is needed.
 * Returns nonzero as soon as a guard fails. */
int ta_run(const i64 *row, char *const *arrays) {
    while (row && *row != -1) {
#ifdef TA_BANDS
        if (*row == -2) {
            row = ta_band(row, arrays);
            continue;
        }
#endif
        row = ta_kernels[*row](row, arrays);
    }
    return !row;
}
