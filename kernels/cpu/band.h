/* Runs a band: consecutive steps, divided into parts that depend on no other part.
 *
 * Its row is: -2; the number of parts, and of slots; the length of each recipe; the recipe for a
 * part, and that for the last part, which may be shorter. A recipe has, for each step, a length n,
 * a row of n entries, and what each entry gains for each part and for each slot. It ends with 0.
 *
 * A slot is a scratch for the values that never leave the band. A thread asks first for the slot
 * that it had last, which is still in its cache. */

#define TA_BANDS

typedef struct {
    const i64 *row;
    char *const *arrays;
    char failed, is_taken[256];
} ta_band_run;

static void ta_band_part(void *context, i64 part) {
    static __thread int last_slot;
    ta_band_run *run = context;
    const i64 parts = run->row[1], slots = run->row[2];
    int slot = last_slot % slots;
    while (__atomic_exchange_n(&run->is_taken[slot], 1, __ATOMIC_ACQUIRE))
        slot = (slot + 1) % slots;
    last_slot = slot;
    const i64 *recipe = run->row + 5 + (part == parts - 1 ? run->row[3] : 0);
    for (i64 n; (n = *recipe++); recipe += 3 * n) {
        i64 row[n];
        for (i64 i = 0; i < n; i++)
            row[i] = recipe[i] + part * recipe[n + i] + slot * recipe[2 * n + i];
        if (!ta_kernels[*row](row, run->arrays)) {
            __atomic_store_n(&run->failed, 1, __ATOMIC_RELAXED);
            break;
        }
    }
    __atomic_store_n(&run->is_taken[slot], 0, __ATOMIC_RELEASE);
}

static const i64 *ta_band(const i64 *row, char *const *arrays) {
    ta_band_run run = {row, arrays, 0, {0}};
    ta_parallel(ta_band_part, &run, row[1]);
    return run.failed ? 0 : row + 5 + row[3] + row[4];
}
