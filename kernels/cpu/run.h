/* Walks a plan. It follows the generated kernels and their list, ta_kernels.
 *
 * A loop in Python records the same few kernels many times, so a plan is data: each kernel is
 * compiled once, and a table says which runs next, and on what. The table holds
 *
 *     the number of arrays, and where a NumPy array object keeps its data pointer;
 *     for each step: its kernel, its number of operands, and (array, byte offset) for each;
 *     -1.
 *
 * Reading the data pointers here spares a Python call for each array. The caller keeps the
 * arrays alive, so no interpreter lock is needed. Returns nonzero as soon as a guard fails. */
int ta_run(const i64 *table, char *const *arrays) {
    const i64 count = table[0], data_field = table[1];
    char *data[count], *operands[TA_MOST_OPERANDS];
    for (i64 i = 0; i < count; i++) data[i] = *(char **)(arrays[i] + data_field);

    for (const i64 *step = table + 2; step[0] >= 0; step += 2 + 2 * step[1]) {
        for (i64 i = 0; i < step[1]; i++) operands[i] = data[step[2 + 2 * i]] + step[3 + 2 * i];
        if (ta_kernels[step[0]](operands)) return 1;
    }
    return 0;
}
