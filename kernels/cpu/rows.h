/* How a generated kernel is called, and finds its operands. */

/* A kernel takes its row of the table that run.h describes, and the NumPy array objects. It returns
 * the next row, or 0 if a guard in it fails. */
typedef const i64 *ta_kernel(const i64 *row, char *const *arrays);

/* Reading the data pointer from the array object spares a Python call for each array. */
TA_INLINE void *ta_operand(const i64 *row, char *const *arrays, int number) {
    return *(char **)(arrays[row[1 + 2 * number]] + TA_DATA_FIELD) + row[2 + 2 * number];
}
