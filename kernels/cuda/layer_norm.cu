// Layer norm of each row of `x` (rows x columns), and its adjoint. RMS norm is the same with
// `centred` 0, which takes the mean to be zero.
//
// Idea: blockDim.x threads share a row, and each keeps four packs of it in registers between the
// passes. Short rows are packed several to a warp. The mean is summed as distances from the row's
// first element and the variance as distances from the mean, so a large mean costs no digits.
// A thread meets the same columns in every row, so the adjoint adds up the cotangents of the
// weight and the bias as it goes. Each block leaves one row of either for `column_sums`.
//
// Traffic: the forward kernel reads one matrix and writes one. The adjoint reads two and writes
// one, and two rows for each block. Only what a row has beyond those packs is read again in each
// pass, from cache while it fits.
//
// Blocks have at most 512 threads.

template <int N>
__device__ inline void normalize_rows(
    real* out, real* means, real* variances, const real* x, const real* maybe_weight,
    const real* maybe_bias, i64 rows, i64 columns, real eps, int centred) {
    each_row(rows, [&](i64 r, bool inside) {
        auto row = part_of<N>(x + r * columns, inside ? columns : 0);
        real mean = 0, squares = 0;
        if (centred) {
            const real first = inside ? x[r * columns] : real(0);
            row.each([&](Pack<N> values, i64, int) {
                for (real value : values.at) mean += value - first;
            });
            mean = first + fold_along_x(mean, Sum()) / real(columns);
        }
        row.each([&](Pack<N> values, i64, int) {
            for (real value : values.at) squares += (value - mean) * (value - mean);
        });
        const real variance = fold_along_x(squares, Sum()) / real(columns);
        const real factor = 1 / sqrt(variance + eps);
        if (inside && threadIdx.x == 0) means[r] = mean, variances[r] = variance;
        row.each([&](Pack<N> values, i64 c, int) {
            const Pack<N> weight = load_or<N>(maybe_weight, c, 1);
            const Pack<N> bias = load_or<N>(maybe_bias, c, 0);
            for (int k = 0; k < N; ++k) {
                values.at[k] = (values.at[k] - mean) * factor * weight.at[k] + bias.at[k];
            }
            store(out + r * columns + c, values);
        });
    });
}

extern "C" __global__ void __launch_bounds__(1024) layer_norm(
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
    real* d_x, real* d_weight, real* d_bias, const real* d_out, const real* x, const real* means,
    const real* variances, const real* weights, i64 rows, i64 columns, real eps, int centred) {
    Pack<N> of_weight[HELD] = {}, of_bias[HELD] = {};
    if (weights) d_weight += blockIdx.x * columns, d_bias += blockIdx.x * columns;
    each_row(rows, [&](i64 r, bool inside) {
        auto of_g = part_of<N>(d_out + r * columns, inside ? columns : 0);
        const auto of_x = part_of<N>(x + r * columns, inside ? columns : 0);
        const real mean = means[r], factor = 1 / sqrt(variances[r] + eps);
        real level = 0, along = 0;
        of_g.each([&](Pack<N> g, i64 c, int slot) {
            const Pack<N> values = of_x.at(c, slot), weight = load_or<N>(weights, c, 1);
            for (int k = 0; k < N; ++k) {
                const real standard = (values.at[k] - mean) * factor;
                const real part = scale(g.at[k], weight.at[k]), term = scale(g.at[k], standard);
                level += part;
                along += scale(part, standard);
                if (slot >= 0) {
                    of_weight[slot].at[k] += term, of_bias[slot].at[k] += g.at[k];
                } else if (weights) {  // a row so long has a whole block, which adds in memory
                    const bool is_first = r == blockIdx.x;
                    d_weight[c + k] = is_first ? term : d_weight[c + k] + term;
                    d_bias[c + k] = is_first ? g.at[k] : d_bias[c + k] + g.at[k];
                }
            }
        });
        level = centred ? fold_along_x(level, Sum()) / real(columns) : real(0);
        along = fold_along_x(along, Sum()) / real(columns);
        of_g.each([&](Pack<N> g, i64 c, int slot) {
            const Pack<N> values = of_x.at(c, slot), weight = load_or<N>(weights, c, 1);
            for (int k = 0; k < N; ++k) {
                const real rest = scale(g.at[k], weight.at[k]) - level;
                g.at[k] = scale(rest - scale((values.at[k] - mean) * factor, along), factor);
            }
            store(d_x + r * columns + c, g);
        });
    });
#pragma unroll
    for (int slot = 0; slot < HELD; ++slot) {
        const int first = slot * blockDim.x * N;
        if (!weights || first >= columns) return;
        write_sum_along_y(d_weight, first + threadIdx.x * N, columns, of_weight[slot]);
        write_sum_along_y(d_bias, first + threadIdx.x * N, columns, of_bias[slot]);
    }
}

// With a weight, its cotangent and the bias's are gridDim.x x columns.
extern "C" __global__ void __launch_bounds__(512) layer_norm_adjoint(
    real* d_x, real* maybe_d_weight, real* maybe_d_bias, const real* d_out, const real* x,
    const real* means, const real* variances, const real* maybe_weight, i64 rows, i64 columns,
    real eps, int centred, int width) {
    if (width == 1) {
        pull_rows<1>(d_x, maybe_d_weight, maybe_d_bias, d_out, x, means, variances, maybe_weight,
                     rows, columns, eps, centred);
    } else {
        pull_rows<PACK>(d_x, maybe_d_weight, maybe_d_bias, d_out, x, means, variances, maybe_weight,
                        rows, columns, eps, centred);
    }
}
