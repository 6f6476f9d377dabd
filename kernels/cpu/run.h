/* Walks a plan. It follows the generated kernels and their list, ta_kernels.
 *
 * A loop in Python records the same few kernels many times, so a plan is data: each kernel is
 * compiled once, and a table says which runs next, and on what. Each step has a row:
 *
 *     its kernel; (array, byte offset) for each operand; any sizes that the kernel leaves open.
 *
 * The table ends with -1. The caller keeps the arrays alive, so no interpreter lock is needed.
 * Returns nonzero as soon as a guard fails. */
int ta_run(const i64 *row, char *const *arrays) {
    while (row && *row >= 0) row = ta_kernels[*row](row, arrays);
    return !row;
}
