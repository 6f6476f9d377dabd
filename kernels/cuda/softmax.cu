// Softmax, log-softmax and attention's masked softmax of each row, and their adjoints.
//
// Idea: blockDim.x threads share a row, and each keeps four packs of it in registers between the
// passes. Short rows are packed several to a warp, and a long row gets a whole block. Along any
// axis but the last, a row's elements lie `step` apart and adjacent rows lie side by side, so
// fewer threads share a row and a warp reads across rows.
//
// Traffic: each operand is read once and the result written once. Only what a row has beyond
// those packs is read again in each pass, from cache while it fits.
//
// Blocks have at most 512 threads. With that as the bound, ptxas would spill to fit two of them.

// `count` rows of `columns` elements, in an array of shape (count / step, columns, step).
struct Rows {
    i64 count, columns, step;
};

// Calls `work(number, start, columns)` for each row of this thread. Past the last, columns is 0.
template <typename Work>
__device__ inline void each_row(Rows rows, Work work) {
    each_row(rows.count, [&](i64 r, bool inside) {
        const i64 across = rows.step == 1 ? 0 : r % rows.step;
        work(r, (r - across) * rows.columns + across, inside ? rows.columns : 0);
    });
}

enum Form { PLAIN, LOGARITHM, MASKED };

// A NaN or a +inf makes `total` NaN, and with it the whole row. So does a row of nothing but -inf,
// unless the form is MASKED: then it gives zeros.
template <Form FORM, int N, typename Read>
__device__ inline void normalize_row(real* out, i64 columns, i64 step, Read read) {
    RowPart<N, Read> share(columns, read);
    real largest = minus_infinity(), total = 0;
    share.each([&](Pack<N>& x, i64, int) {
        for (int n = 0; n < N; ++n) largest = fmax(largest, x.at[n]);
    });
    largest = fold_along_x(largest, Largest());
    if (FORM == MASKED && largest == minus_infinity()) largest = 0;
    share.each([&](Pack<N>& x, i64, int) {
        for (int n = 0; n < N; ++n) {
            const real weight = exp(x.at[n] - largest);
            total += weight;
            if (FORM != LOGARITHM) x.at[n] = weight;
        }
    });
    total = fold_along_x(total, Sum());
    const real last = FORM == LOGARITHM ? log(total) : total == 0 ? real(0) : 1 / total;
    share.each([&](Pack<N>& x, i64 c, int slot) {
        for (int n = 0; n < N; ++n) {
            if (FORM == LOGARITHM) x.at[n] = (x.at[n] - largest) - last;
            else x.at[n] = (slot >= 0 ? x.at[n] : exp(x.at[n] - largest)) * last;
        }
        store(out + c * step, x);
    });
}

template <Form FORM, int N>
__device__ inline void normalize_rows(real* out, const real* x, Rows rows) {
    const i64 step = N > 1 ? 1 : rows.step;
    each_row(rows, [&](i64, i64 start, i64 columns) {
        const auto read = [=](i64 c) { return load<N>(x + start + c * step); };
        normalize_row<FORM, N>(out + start, columns, step, read);
    });
}

extern "C" __global__ void __launch_bounds__(768) softmax(
    real* out, const real* x, i64 rows, i64 columns, i64 step, int width) {
    if (width > 1) normalize_rows<PLAIN, PACK>(out, x, {rows, columns, step});
    else normalize_rows<PLAIN, 1>(out, x, {rows, columns, step});
}

extern "C" __global__ void __launch_bounds__(768) log_softmax(
    real* out, const real* x, i64 rows, i64 columns, i64 step, int width) {
    if (width > 1) normalize_rows<LOGARITHM, PACK>(out, x, {rows, columns, step});
    else normalize_rows<LOGARITHM, 1>(out, x, {rows, columns, step});
}

// What is added to the scores, as `mask_arguments` in softmax.py describes it.
struct Addend {
    const real* values;
    i64 repeat, count, matrix_step, row_step;
    int column_step;
};

template <int N>
__device__ inline void mask_rows(
    real* out, const real* scores, Rows rows, i64 queries, bool causal, Addend mask) {
    each_row(rows, [&](i64 r, i64 start, i64 columns) {
        const i64 matrix = r / queries, query = r - matrix * queries;
        const i64 seen = causal ? query + 1 : columns;
        const real* added = mask.values;
        if (added) {
            added += matrix / mask.repeat % mask.count * mask.matrix_step + query * mask.row_step;
        }
        normalize_row<MASKED, N>(out + start, columns, 1, [=](i64 c) {
            Pack<N> x = c < seen ? load<N>(scores + start + c) : Pack<N>();
            for (int n = 0; n < N; ++n) {
                if (c + n >= seen) x.at[n] = minus_infinity();
                else if (added) x.at[n] += added[mask.column_step ? c + n : 0];
            }
            return x;
        });
    });
}

extern "C" __global__ void __launch_bounds__(768) masked_softmax(
    real* out, const real* scores, i64 rows, i64 columns, i64 step, int width, i64 queries,
    bool causal, const real* maybe_mask, i64 repeat, i64 count, i64 matrix_step, i64 row_step,
    int column_step) {
    const Addend mask = {maybe_mask, repeat, count, matrix_step, row_step, column_step};
    if (width > 1) mask_rows<PACK>(out, scores, {rows, columns, step}, queries, causal, mask);
    else mask_rows<1>(out, scores, {rows, columns, step}, queries, causal, mask);
}

// With y the forward result: y * (g - sum(g * y)), or for the logarithm g - exp(y) * sum(g).
template <Form FORM, int N>
__device__ inline void pull_rows(real* d_x, const real* g, const real* result, Rows rows) {
    const i64 step = N > 1 ? 1 : rows.step;
    each_row(rows, [&](i64, i64 start, i64 columns) {
        auto of_g = part_of<N>(g + start, columns, step);
        const auto of_y = part_of<N>(result + start, columns, step);
        real total = 0;
        of_g.each([&](Pack<N> g, i64 c, int slot) {
            const Pack<N> y = of_y.at(c, slot);
            for (int n = 0; n < N; ++n) total += FORM == PLAIN ? scale(g.at[n], y.at[n]) : g.at[n];
        });
        total = fold_along_x(total, Sum());
        of_g.each([&](Pack<N> g, i64 c, int slot) {
            const Pack<N> y = of_y.at(c, slot);
            for (int n = 0; n < N; ++n) {
                if (FORM == PLAIN) g.at[n] = scale(g.at[n] - total, y.at[n]);
                else g.at[n] -= scale(total, exp(y.at[n]));
            }
            store(d_x + start + c * step, g);
        });
    });
}

extern "C" __global__ void __launch_bounds__(768) softmax_adjoint(
    real* d_x, const real* g, const real* result, i64 rows, i64 columns, i64 step, int width) {
    if (width > 1) pull_rows<PLAIN, PACK>(d_x, g, result, {rows, columns, step});
    else pull_rows<PLAIN, 1>(d_x, g, result, {rows, columns, step});
}

extern "C" __global__ void __launch_bounds__(768) log_softmax_adjoint(
    real* d_x, const real* g, const real* result, i64 rows, i64 columns, i64 step, int width) {
    if (width > 1) pull_rows<LOGARITHM, PACK>(d_x, g, result, {rows, columns, step});
    else pull_rows<LOGARITHM, 1>(d_x, g, result, {rows, columns, step});
}
