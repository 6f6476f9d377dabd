// Layer norm of each row of `x` (rows x columns), and its adjoint. RMS norm is the same with
// `centred` 0, which takes the mean to be zero.
//
// Idea: blockDim.x threads share a row and read it side by side, 16 bytes at a time where they
// can. Short rows are packed several to a warp. The mean is summed as distances from the row's
// first element and the variance as distances from the mean, so a large mean costs no digits.
// The cotangents of the weight and the bias are sums down the columns, which want the other
// division of the work, and so have a kernel of their own.
//
// Traffic: the forward kernel reads one matrix and writes one, and the adjoint reads two and
// writes one; a row's later passes come from cache while it fits. `layer_norm_affine` reads the
// same two, and writes gridDim.y rows of sums for `layer_norm_totals` to add up.

template <int N>
__device__ inline Pack<N> load_or(const real* maybe_from, i64 c, real otherwise) {
    if (maybe_from) return load<N>(maybe_from + c);
    Pack<N> values;
    for (int k = 0; k < N; ++k) values.at[k] = otherwise;
    return values;
}

template <int N>
__device__ inline void normalize_rows(
    real* out, real* means, real* variances, const real* x, const real* maybe_weight,
    const real* maybe_bias, i64 rows, i64 columns, real eps, int centred) {
    const int start = threadIdx.x * N, step = blockDim.x * N;
    for (i64 top = (i64)blockIdx.x * blockDim.y; top < rows; top += (i64)gridDim.x * blockDim.y) {
        // Threads past the last row read nothing, but must join the folds.
        const i64 r = top + threadIdx.y, end = r < rows ? columns : 0;
        const real* row = x + r * end;
        real mean = 0, squares = 0;
        if (centred) {
            const real first = row[0];
            for (i64 c = start; c < end; c += step) {
                const Pack<N> values = load<N>(row + c);
                for (int k = 0; k < N; ++k) mean += values.at[k] - first;
            }
            mean = first + fold_along_x(mean, Sum()) / real(columns);
        }
        for (i64 c = start; c < end; c += step) {
            const Pack<N> values = load<N>(row + c);
            for (int k = 0; k < N; ++k) squares += (values.at[k] - mean) * (values.at[k] - mean);
        }
        const real variance = fold_along_x(squares, Sum()) / real(columns);
        const real factor = 1 / sqrt(variance + eps);
        if (end && threadIdx.x == 0) means[r] = mean, variances[r] = variance;
        for (i64 c = start; c < end; c += step) {
            Pack<N> values = load<N>(row + c);
            const Pack<N> weight = load_or<N>(maybe_weight, c, 1);
            const Pack<N> bias = load_or<N>(maybe_bias, c, 0);
            for (int k = 0; k < N; ++k) {
                values.at[k] = (values.at[k] - mean) * factor * weight.at[k] + bias.at[k];
            }
            store(out + r * columns + c, values);
        }
    }
}

extern "C" __global__ void layer_norm(
    real* out, real* means, real* variances, const real* x, const real* maybe_weight,
    const real* maybe_bias, i64 rows, i64 columns, real eps, int centred, int width) {
    if (width == 1) {
        normalize_rows<1>(
            out, means, variances, x, maybe_weight, maybe_bias, rows, columns, eps, centred);
    } else {
        normalize_rows<PACK>(
            out, means, variances, x, maybe_weight, maybe_bias, rows, columns, eps, centred);
    }
}

// With `part` the cotangent of the standardised row, that of the row is `factor` times what is
// left of `part` without its mean (`level`) and its component `along` the standardised row.
template <int N>
__device__ inline void pull_rows(
    real* d_x, const real* d_out, const real* x, const real* means, const real* variances,
    const real* maybe_weight, i64 rows, i64 columns, real eps, int centred) {
    const int start = threadIdx.x * N, step = blockDim.x * N;
    for (i64 top = (i64)blockIdx.x * blockDim.y; top < rows; top += (i64)gridDim.x * blockDim.y) {
        const i64 r = top + threadIdx.y, end = r < rows ? columns : 0, row = r * end;
        const real mean = means[end ? r : 0], factor = 1 / sqrt(variances[end ? r : 0] + eps);
        real level = 0, along = 0;
        for (i64 c = start; c < end; c += step) {
            const Pack<N> g = load<N>(d_out + row + c), values = load<N>(x + row + c);
            const Pack<N> weight = load_or<N>(maybe_weight, c, 1);
            for (int k = 0; k < N; ++k) {
                const real part = scale(g.at[k], weight.at[k]);
                level += part;
                along += scale(part, (values.at[k] - mean) * factor);
            }
        }
        level = centred ? fold_along_x(level, Sum()) / real(columns) : real(0);
        along = fold_along_x(along, Sum()) / real(columns);
        for (i64 c = start; c < end; c += step) {
            Pack<N> g = load<N>(d_out + row + c);
            const Pack<N> values = load<N>(x + row + c), weight = load_or<N>(maybe_weight, c, 1);
            for (int k = 0; k < N; ++k) {
                const real rest = scale(g.at[k], weight.at[k]) - level;
                g.at[k] = scale(rest - scale((values.at[k] - mean) * factor, along), factor);
            }
            store(d_x + row + c, g);
        }
    }
}

extern "C" __global__ void layer_norm_adjoint(
    real* d_x, const real* d_out, const real* x, const real* means, const real* variances,
    const real* maybe_weight, i64 rows, i64 columns, real eps, int centred, int width) {
    if (width == 1) {
        pull_rows<1>(d_x, d_out, x, means, variances, maybe_weight, rows, columns, eps, centred);
    } else {
        pull_rows<PACK>(d_x, d_out, x, means, variances, maybe_weight, rows, columns, eps, centred);
    }
}

// `d_weight` and `d_bias` are gridDim.y x columns.
extern "C" __global__ void layer_norm_affine(
    real* d_weight, real* d_bias, const real* d_out, const real* x, const real* means,
    const real* variances, i64 rows, i64 columns, real eps) {
    const i64 c = grid_x();
    real of_weight = 0, of_bias = 0;
    for (i64 r = grid_y(); c < columns && r < rows; r += grid_height()) {
        const real g = d_out[r * columns + c];
        of_weight += scale(g, (x[r * columns + c] - means[r]) * rsqrt(variances[r] + eps));
        of_bias += g;
    }
    of_weight = sum_along_y(of_weight);
    __syncthreads();  // the second sum uses the shared memory of the first
    of_bias = sum_along_y(of_bias);
    if (c < columns && threadIdx.y == 0) {
        d_weight[(i64)blockIdx.y * columns + c] = of_weight;
        d_bias[(i64)blockIdx.y * columns + c] = of_bias;
    }
}

// The grid is two blocks high: one for the weight, and one for the bias.
extern "C" __global__ void layer_norm_totals(
    real* d_weight, real* d_bias, const real* weight_parts, const real* bias_parts, i64 rows,
    i64 columns) {
    const real* parts = blockIdx.y ? bias_parts : weight_parts;
    const i64 c = grid_x();
    real sum = 0;
    for (i64 r = threadIdx.y; c < columns && r < rows; r += blockDim.y) {
        sum += parts[r * columns + c];
    }
    sum = sum_along_y(sum);
    if (c < columns && threadIdx.y == 0) (blockIdx.y ? d_bias : d_weight)[c] = sum;
}
