// A bias added to each row of `x` (rows x columns) and then an activation, and its adjoint.
//
// Idea: a thread keeps one column and walks down it, so a warp touches adjacent addresses, and
// the bias, or the running sum of its gradient, stays in a register. The adjoint needs only the
// activation's output. Each row of its grid gives one row of sums; where a tall matrix takes
// several, `column_sums` adds them up, in the fixed order that atomics would not give.
//
// Traffic: the forward kernel reads one matrix and writes one. The adjoint reads two and writes
// one, and the bias gradient costs it gridDim.y more rows, not another pass.

enum Activation { RELU = 0, TANH = 1 };

__device__ inline real activate(int activation, real x) {
    if (activation == TANH) return tanh(x);
    return x <= 0 ? real(0) : x;  // keeps a NaN
}

__device__ inline real slope(int activation, real out) {
    return activation == TANH ? 1 - out * out : real(out > 0);
}

extern "C" __global__ void bias_activation(
    real* out, const real* x, const real* bias, i64 rows, i64 columns, int activation) {
    const i64 c = grid_x();
    if (c >= columns) return;
    const real shift = bias[c];
    for (i64 r = grid_y(); r < rows; r += grid_height()) {
        out[r * columns + c] = activate(activation, x[r * columns + c] + shift);
    }
}

// `sums` is gridDim.y x columns.
extern "C" __global__ void bias_activation_adjoint(
    real* d_x, real* sums, const real* d_out, const real* out, i64 rows, i64 columns,
    int activation) {
    const i64 c = grid_x();
    real sum = 0;
    for (i64 r = grid_y(); c < columns && r < rows; r += grid_height()) {
        const real part = scale(d_out[r * columns + c], slope(activation, out[r * columns + c]));
        d_x[r * columns + c] = part;
        sum += part;
    }
    sum = sum_along_y(sum);
    if (c < columns && threadIdx.y == 0) sums[(i64)blockIdx.y * columns + c] = sum;
}

// The grid is one block high.
extern "C" __global__ void column_sums(real* sums, const real* x, i64 rows, i64 columns) {
    const i64 c = grid_x();
    real sum = 0;
    for (i64 r = threadIdx.y; c < columns && r < rows; r += blockDim.y) sum += x[r * columns + c];
    sum = sum_along_y(sum);
    if (c < columns && threadIdx.y == 0) sums[c] = sum;
}
