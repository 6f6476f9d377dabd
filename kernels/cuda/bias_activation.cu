// An activation of `x`, to each row of which (rows x columns) a bias may be added first, and the
// adjoints.
//
// Idea: with nothing to reduce, the threads stride over the flat array in packs, whatever its
// shape. For the bias gradient a thread keeps one pack of columns and walks down it, so a warp
// touches adjacent addresses and the running sums stay in registers. Each row of that grid gives
// one row of sums; where a tall matrix takes several, `column_sums` adds them up, in the fixed
// order that atomics would not give. What the adjoints read, `kept`, is the output of ReLU and
// tanh, and the input of the others, to which they add the bias again.
//
// Traffic: the forward kernel reads one array and writes one. An adjoint reads two and writes
// one, and the bias gradient costs it gridDim.y more rows, not another pass.

enum Activation { RELU = 0, TANH = 1, GELU = 2, GELU_TANH = 3, SILU = 4 };

// The last three are x * gate(x). Beyond SATURATED a gate is exactly 0 or 1, so x is limited to
// that wherever an infinity would meet a zero. The comparisons keep a NaN.
constexpr real SATURATED = 1000;
constexpr real LINEAR = real(1.5957691216057308), CUBIC = real(0.044715 * 1.5957691216057308);

__device__ inline real logistic(real x) { return 1 / (1 + exp(-x)); }
__device__ inline real normal(real x) { return erfc(x * real(-0.7071067811865476)) / 2; }

__device__ inline real logit_of_gate(int activation, real x) {
    return activation == SILU ? x : x * (LINEAR + CUBIC * x * x);
}

__device__ inline real activate(int activation, real x) {
    if (activation == RELU) return x <= 0 ? real(0) : x;
    if (activation == TANH) return tanh(x);
    x = x < -SATURATED ? -SATURATED : x;
    return x * (activation == GELU ? normal(x) : logistic(logit_of_gate(activation, x)));
}

__device__ inline real slope(int activation, real kept) {
    if (activation == RELU) return real(kept > 0);
    if (activation == TANH) return 1 - kept * kept;
    const real x = kept < -SATURATED ? -SATURATED : kept > SATURATED ? SATURATED : kept;
    if (activation == GELU) return normal(x) + x * real(0.3989422804014327) * exp(x * x / -2);
    // From the odds of the less likely side, neither the gate nor 1 less the gate cancels.
    const real odds = exp(-fabs(logit_of_gate(activation, x))), likely = 1 / (1 + odds);
    const real rate = activation == SILU ? real(1) : LINEAR + 3 * CUBIC * x * x;
    return likely * ((x < 0 ? odds : real(1)) + x * rate * odds * likely);
}

template <int N>
__device__ inline void activate_all(
    real* out, const real* x, const real* bias, i64 size, i64 columns, int activation) {
    const i64 first = grid_x() * N, step = grid_width() * N;
    // The column follows the offset by addition, which spares a 64-bit division for each pack.
    const i64 advance = bias ? step % columns : 0;
    i64 c = bias ? first % columns : 0;
    for (i64 i = first; i < size; i += step) {
        Pack<N> values = load<N>(x + i);
        if (bias) {
            const Pack<N> shifts = load<N>(bias + c);
            for (int k = 0; k < N; ++k) values.at[k] += shifts.at[k];
            c += c + advance < columns ? advance : advance - columns;
        }
#pragma unroll
        for (int k = 0; k < N; ++k) values.at[k] = activate(activation, values.at[k]);
        store(out + i, values);
    }
}

extern "C" __global__ void __launch_bounds__(256) bias_activation(
    real* out, const real* x, const real* maybe_bias, i64 size, i64 columns, int activation,
    int width) {
    if (width == PACK) activate_all<PACK>(out, x, maybe_bias, size, columns, activation);
    else activate_all<1>(out, x, maybe_bias, size, columns, activation);
}

// Writes and returns the cotangent of one pack.
template <int N>
__device__ inline Pack<N> pull_back(
    real* d_x, const real* d_out, const real* kept, const Pack<N>& shifts, int activation) {
    Pack<N> parts = load<N>(d_out);
    const Pack<N> values = load<N>(kept);
#pragma unroll
    for (int k = 0; k < N; ++k) {
        parts.at[k] = scale(parts.at[k], slope(activation, values.at[k] + shifts.at[k]));
    }
    store(d_x, parts);
    return parts;
}

template <int N>
__device__ inline void pull_back_all(
    real* d_x, const real* d_out, const real* x, i64 size, int activation) {
    for (i64 i = grid_x() * N; i < size; i += grid_width() * N) {
        pull_back<N>(d_x + i, d_out + i, x + i, Pack<N>{}, activation);
    }
}

extern "C" __global__ void __launch_bounds__(256) gated_adjoint(
    real* d_x, const real* d_out, const real* x, i64 size, int activation, int width) {
    if (width == PACK) pull_back_all<PACK>(d_x, d_out, x, size, activation);
    else pull_back_all<1>(d_x, d_out, x, size, activation);
}

template <int N>
__device__ inline void pull_back_columns(
    real* d_x, real* sums, const real* d_out, const real* kept, const real* bias, i64 rows,
    i64 columns, int activation) {
    const i64 c = grid_x() * N;
    const bool inside = c < columns;
    Pack<N> shifts{}, totals{};
    if (inside && bias) shifts = load<N>(bias + c);
    for (i64 r = grid_y(); inside && r < rows; r += grid_height()) {
        const i64 i = r * columns + c;
        const Pack<N> parts = pull_back<N>(d_x + i, d_out + i, kept + i, shifts, activation);
        for (int k = 0; k < N; ++k) totals.at[k] += parts.at[k];
    }
    write_sum_along_y(sums + blockIdx.y * columns, c, columns, totals);
}

// `sums` is gridDim.y x columns.
extern "C" __global__ void __launch_bounds__(256) bias_activation_adjoint(
    real* d_x, real* sums, const real* d_out, const real* kept, const real* maybe_bias, i64 rows,
    i64 columns, int activation, int width) {
    if (width == PACK) {
        pull_back_columns<PACK>(d_x, sums, d_out, kept, maybe_bias, rows, columns, activation);
    } else {
        pull_back_columns<1>(d_x, sums, d_out, kept, maybe_bias, rows, columns, activation);
    }
}
