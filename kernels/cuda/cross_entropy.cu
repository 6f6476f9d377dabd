// Softmax cross-entropy of each row of `logits` (rows x columns), and its adjoint.
//
// Idea: blockDim.x threads share a row and read it side by side. Short rows are packed several
// to a warp, and a long row gets a whole block. The adjoint computes the softmax again, which is
// cheaper than storing it in the forward pass and loading it here.
//
// Traffic: the forward kernel reads the logits and writes one number a row. The adjoint reads
// them and writes as many. A row's second and third passes come from cache while the row fits.

// The softmax of a row is exp(x - largest) / total.
struct Normalizer {
    real largest, total;
};

// A NaN, a +inf, or a row of nothing but -inf makes `total` NaN, and with it the whole row.
// Threads past the last row pass 0 columns: they read nothing, but must join the folds.
__device__ inline Normalizer normalize(const real* x, i64 columns) {
    real largest = columns ? x[0] : real(0);
    for (i64 c = threadIdx.x; c < columns; c += blockDim.x) largest = fmax(largest, x[c]);
    largest = fold_along_x(largest, Largest());
    real total = 0;
    for (i64 c = threadIdx.x; c < columns; c += blockDim.x) total += exp(x[c] - largest);
    return {largest, fold_along_x(total, Sum())};
}

extern "C" __global__ void cross_entropy(
    real* losses, const real* logits, const i64* labels, i64 rows, i64 columns) {
    const i64 stride = (i64)gridDim.x * blockDim.y;
    for (i64 first = (i64)blockIdx.x * blockDim.y; first < rows; first += stride) {
        const i64 r = first + threadIdx.y;
        const bool inside = r < rows;
        const real* x = logits + (inside ? r * columns : 0);
        const Normalizer row = normalize(x, inside ? columns : 0);
        if (inside && threadIdx.x == 0) {
            // Labels are checked before the launch. Even so, a bad one never becomes an address.
            const i64 label = labels[r];
            const real chosen = 0 <= label && label < columns ? x[label] - row.largest : real(0);
            losses[r] = log(row.total) - chosen;
        }
    }
}

extern "C" __global__ void cross_entropy_adjoint(
    real* d_logits, const real* logits, const i64* labels, const real* d_losses, i64 rows,
    i64 columns) {
    const i64 stride = (i64)gridDim.x * blockDim.y;
    for (i64 first = (i64)blockIdx.x * blockDim.y; first < rows; first += stride) {
        const i64 r = first + threadIdx.y;
        const bool inside = r < rows;
        const real* x = logits + (inside ? r * columns : 0);
        // The last fold ends every read of another thread's logit, so d_logits may be logits.
        const Normalizer row = normalize(x, inside ? columns : 0);
        if (!inside) continue;
        const i64 label = labels[r];
        const real d_loss = d_losses[r];
        for (i64 c = threadIdx.x; c < columns; c += blockDim.x) {
            const real softmax = exp(x[c] - row.largest) / row.total;
            d_logits[r * columns + c] = scale(d_loss, softmax - real(c == label));
        }
    }
}
