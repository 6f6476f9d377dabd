// One step of SGD or Adam on `count` parameters at once.
//
// Idea: the tables of pointers travel in the launch itself. Parameter t has the blocks from
// end[t - 1] up to end[t], in proportion to its size, and they stride over it. The rate, the
// momentum and the step counts are read from device memory, so a recorded launch follows them.
//
// Every block of a parameter reads its step count, so the launch may advance the count only into
// another buffer. To advance it in place, `maybe_new_step` is null and `count_steps` follows.
//
// Traffic: each array is read once, and all but the gradient written once. Accesses take 16 bytes
// if all of a parameter's arrays are aligned so.

// This thread's part of the work.
struct Share {
    int t;        // the parameter
    i64 first;    // the thread's number among those that work on it
    i64 threads;  // how many of them there are
};

__device__ __forceinline__ Share find_share(const Table<int>& end, int count) {
    const int block = blockIdx.x;
    int t = 0;
    for (int last = count - 1; t < last;) {
        const int middle = (t + last) / 2;
        if (block < end.at[middle]) last = middle;
        else t = middle + 1;
    }
    const int start = t ? end.at[t - 1] : 0;
    return {t, (i64)(block - start) * blockDim.x + threadIdx.x,
            (i64)(end.at[t] - start) * blockDim.x};
}

template <typename... Pointers>
__device__ __forceinline__ bool are_aligned(Pointers... pointers) {
    return ((u64)pointers | ...) % sizeof(Pack<PACK>) == 0;
}

// Runs `rule.at<N>(offset)` on the thread's packs, and on its elements among the rest.
template <typename Rule>
__device__ __forceinline__ void sweep(const Rule& rule, Share share, i64 size, bool is_aligned) {
    const i64 packed = is_aligned ? size - size % PACK : 0;
    for (i64 i = share.first * PACK; i < packed; i += share.threads * PACK) {
        rule.template at<PACK>(i);
    }
    for (i64 i = packed + share.first; i < size; i += share.threads) rule.template at<1>(i);
}

// Without a decay there is no product, or an infinite parameter would spoil its state.
__device__ inline real slope(real param, real grad, bool maximize, real decay) {
    if (maximize) grad = -grad;
    return decay != 0 ? grad + decay * param : grad;
}

struct SgdRule {
    real *new_param, *new_velocity;
    const real *param, *velocity, *grad;
    real rate, keep, take, decay;
    bool has_momentum, nesterov, maximize;

    template <int N>
    __device__ __forceinline__ void at(i64 i) const {
        Pack<N> p = load<N>(param + i), g = load<N>(grad + i), v = {};
        if (has_momentum) v = load<N>(velocity + i);
        for (int k = 0; k < N; ++k) {
            real move = slope(p.at[k], g.at[k], maximize, decay);
            if (has_momentum) {
                v.at[k] = keep * v.at[k] + take * move;
                move = nesterov ? move + keep * v.at[k] : v.at[k];
            }
            p.at[k] -= rate * move;
        }
        store<N>(new_param + i, p);
        if (has_momentum) store<N>(new_velocity + i, v);
    }
};

// Tables that the options leave unused hold null.
extern "C" __global__ void __launch_bounds__(256) sgd(
    Table<const real*> grad, Table<i64> size, Table<int> end, Table<double*> maybe_new_step,
    Table<const double*> maybe_step, Table<real*> new_param, Table<real*> maybe_new_velocity,
    Table<const real*> param, Table<const real*> maybe_velocity, const double* rate,
    const double* maybe_momentum, real undamped, real decay, bool nesterov, bool maximize,
    int count) {
    const Share share = find_share(end, count);
    const int t = share.t;
    const double step = maybe_step.at[t] ? *maybe_step.at[t] : 0;
    if (share.first == 0 && maybe_new_step.at[t]) *maybe_new_step.at[t] = step + 1;

    const SgdRule rule = {
        new_param.at[t], maybe_new_velocity.at[t], param.at[t], maybe_velocity.at[t], grad.at[t],
        real(*rate), maybe_momentum ? real(*maybe_momentum) : real(0),
        step == 0 ? real(1) : undamped, decay, maybe_momentum != nullptr, nesterov, maximize};
    sweep(rule, share, size.at[t],
          are_aligned(rule.new_param, rule.new_velocity, rule.param, rule.velocity, rule.grad));
}

struct AdamRule {
    real *new_param, *new_mean, *new_square, *new_peak;
    const real *param, *mean, *square, *peak, *grad;
    real keep1, take1, keep2, take2, eps, decay, shrink, stride, unbias;
    bool maximize, amsgrad;

    template <int N>
    __device__ __forceinline__ void at(i64 i) const {
        Pack<N> p = load<N>(param + i), g = load<N>(grad + i);
        Pack<N> m = load<N>(mean + i), v = load<N>(square + i), top = {};
        if (amsgrad) top = load<N>(peak + i);
        for (int k = 0; k < N; ++k) {
            const real s = slope(p.at[k], g.at[k], maximize, decay);
            m.at[k] = keep1 * m.at[k] + take1 * s;
            const real now = v.at[k] = keep2 * v.at[k] + take2 * s * s;
            if (!amsgrad || now > top.at[k] || now != now) top.at[k] = now;
            p.at[k] = p.at[k] * shrink - stride * (m.at[k] / (sqrt(top.at[k]) * unbias + eps));
        }
        store<N>(new_param + i, p);
        store<N>(new_mean + i, m);
        store<N>(new_square + i, v);
        if (amsgrad) store<N>(new_peak + i, top);
    }
};

// 1 - beta^step from 1 - beta. It does not cancel, so it needs no double precision.
__device__ inline real correction(real take, real step) { return -expm1(step * log1p(-take)); }

// With `amsgrad`, entry count + t of the tables of squares is the peak of parameter t.
extern "C" __global__ void __launch_bounds__(256) adam(
    Table<const real*> grad, Table<i64> size, Table<int> end, Table<double*> maybe_new_step,
    Table<const double*> step, Table<real*> new_param, Table<real*> new_mean,
    Table<real*> new_square, Table<const real*> param, Table<const real*> mean,
    Table<const real*> square, const double* rate, const double* beta1, real keep2, real take2,
    real eps, real decay, bool decoupled, bool maximize, bool amsgrad, int count) {
    const Share share = find_share(end, count);
    const int t = share.t, top = amsgrad ? count + t : t;
    const double steps = *step.at[t] + 1;
    if (share.first == 0 && maybe_new_step.at[t]) *maybe_new_step.at[t] = steps;

    const real take1 = real(1 - *beta1), lr = real(*rate);
    const AdamRule rule = {
        new_param.at[t], new_mean.at[t], new_square.at[t], new_square.at[top],
        param.at[t], mean.at[t], square.at[t], square.at[top], grad.at[t],
        real(*beta1), take1, keep2, take2, eps,
        decoupled ? real(0) : decay, decoupled ? 1 - lr * decay : real(1),
        lr / correction(take1, real(steps)), 1 / sqrt(correction(take2, real(steps))),
        maximize, amsgrad};
    sweep(rule, share, size.at[t],
          are_aligned(rule.new_param, rule.new_mean, rule.new_square, rule.new_peak, rule.param,
                      rule.mean, rule.square, rule.peak, rule.grad));
}

extern "C" __global__ void count_steps(
    Table<double*> new_step, Table<const double*> step, int count) {
    const int t = threadIdx.x;
    if (t < count) *new_step.at[t] = *step.at[t] + 1;
}
