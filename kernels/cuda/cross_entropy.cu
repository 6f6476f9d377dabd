// Softmax cross-entropy of each row of `logits` (rows x columns), its mean, and their adjoints.
// A row with a negative label is ignored: its logits are not read, and its results are zero.
//
// Idea: blockDim.x threads share a row and read it side by side, in packs. Short rows lie several
// to a warp, and a long row gets a whole block. One pass gives the largest logit and the sum of
// exponentials, since a thread rescales its sum whenever it meets a larger logit. The adjoint
// computes the softmax again, which is cheaper than storing it and loading it.
//
// Traffic: the forward kernel reads the logits once and writes one number a row. The adjoint reads
// them twice, the second time from cache while the row fits, and writes as many.

// The softmax of a row is exp(x - largest) / total.
struct Normalizer {
    real largest, total;
};

// The search for the largest logit starts from this, because -inf less -inf would be NaN.
constexpr real LOWEST = real(sizeof(real) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308);

// A NaN or a +inf makes `total` NaN, and a row of nothing but -inf makes it 0. Either way all the
// row's results are NaN. Threads with no row to read pass 0 columns, but must join the folds.
template <int N>
__device__ inline Normalizer normalize(const real* x, i64 columns) {
    real largest = LOWEST, total = 0;
#pragma unroll(sizeof(real) == 4 ? 2 : 1)  // more loads in flight, where the registers allow
    for (i64 c = threadIdx.x * N; c < columns; c += blockDim.x * N) {
        const Pack<N> values = load<N>(x + c);
        real peak = largest;
        for (int k = 0; k < N; ++k) peak = fmax(peak, values.at[k]);
        if (peak > largest) total *= exp(largest - peak);
        largest = peak;
        for (int k = 0; k < N; ++k) total += exp(values.at[k] - largest);
    }
    const real of_row = fold_along_x(largest, Largest());
    return {of_row, fold_along_x(total * exp(largest - of_row), Sum())};
}

// Returns the label of row `r`, or -1 if that is ignored. Labels are checked before the launch.
// Even so, a bad one never becomes an address.
__device__ inline i64 label_of(const i64* labels, i64 r, i64 columns) {
    return labels[r] < columns ? labels[r] : -1;
}

extern "C" __global__ void cross_entropy(
    real* losses, const real* logits, const i64* labels, i64 rows, i64 columns, int width) {
    each_row(rows, [&](i64 r, bool inside) {
        const i64 label = inside ? label_of(labels, r, columns) : -1;
        const real* x = logits + r * columns;
        const i64 length = label < 0 ? 0 : columns;
        const Normalizer row = width == PACK ? normalize<PACK>(x, length) : normalize<1>(x, length);
        if (inside && threadIdx.x == 0) {
            losses[r] = label < 0 ? real(0) : log(row.total) - (x[label] - row.largest);
        }
    });
}

// A thread writes only the places that it alone reads, so d_logits may be logits.
template <int N>
__device__ inline void pull_back_rows(
    real* d_logits, const real* logits, const i64* labels, const real* d_losses, bool is_shared,
    i64 rows, i64 columns) {
    each_row(rows, [&](i64 r, bool inside) {
        const i64 label = inside ? label_of(labels, r, columns) : -1;
        const i64 start = r * columns;
        const Normalizer row = normalize<N>(logits + start, label < 0 ? 0 : columns);
        if (!inside) return;
        const real d_loss = d_losses[is_shared ? 0 : r], share = 1 / row.total;
        for (i64 c = threadIdx.x * N; c < columns; c += blockDim.x * N) {
            Pack<N> parts{};
            if (label >= 0) {
                parts = load<N>(logits + start + c);
                for (int k = 0; k < N; ++k) {
                    const real softmax = exp(parts.at[k] - row.largest) * share;
                    parts.at[k] = scale(d_loss, softmax - real(c + k == label));
                }
            }
            store(d_logits + start + c, parts);
        }
    });
}

// `d_losses` has a number for each row, or one that `is_shared` by all.
extern "C" __global__ void __launch_bounds__(1024) cross_entropy_adjoint(
    real* d_logits, const real* logits, const i64* labels, const real* d_losses, bool is_shared,
    i64 rows, i64 columns, int width) {
    if (width == PACK) {
        pull_back_rows<PACK>(d_logits, logits, labels, d_losses, is_shared, rows, columns);
    } else {
        pull_back_rows<1>(d_logits, logits, labels, d_losses, is_shared, rows, columns);
    }
}

// Divides the sum of `size` values by the number of rows that are not ignored. That gives the mean
// of the losses, or from the mean's one cotangent that of each loss. The grid is a single block.
extern "C" __global__ void per_counted_row(
    real* out, const real* values, i64 size, const i64* labels, i64 rows) {
    real sum = 0, count = 0;
    for (i64 i = threadIdx.x; i < size; i += blockDim.x) sum += values[i];
    for (i64 r = threadIdx.x; r < rows; r += blockDim.x) count += real(labels[r] >= 0);
    sum = fold_along_x(sum, Sum());
    count = fold_along_x(count, Sum());
    if (threadIdx.x == 0) *out = sum / count;
}
