// One Adam step on a parameter of `size` elements.
//
// Idea: the whole update is one pass. The step count and the rate are read from device memory,
// so a recorded launch follows them. The bias corrections need double precision, because
// 1 - beta^step cancels; that is slow on most GPUs, so one thread a block works them out.
//
// Traffic: four arrays read and three written, each once.

extern "C" __global__ void adam(
    real* new_param, real* new_mean, real* new_square, const real* param, const real* grad,
    const real* mean, const real* square, const double* step, const double* rate, i64 size,
    double beta1, double beta2, real eps, double weight_decay) {
    __shared__ real stride, unbias;
    if (threadIdx.x == 0) {
        stride = real(*rate / (1 - pow(beta1, *step)));
        unbias = real(1 / sqrt(1 - pow(beta2, *step)));
    }
    __syncthreads();

    const real keep1 = real(beta1), take1 = real(1 - beta1);
    const real keep2 = real(beta2), take2 = real(1 - beta2);
    const real decay = real(weight_decay);
    const bool decays = weight_decay != 0;  // else an infinite parameter would spoil its moments
    for (i64 i = grid_x(); i < size; i += grid_width()) {
        const real p = param[i];
        const real g = decays ? grad[i] + decay * p : grad[i];
        const real m = keep1 * mean[i] + take1 * g;
        const real v = keep2 * square[i] + take2 * g * g;
        new_param[i] = p - stride * (m / (sqrt(v) * unbias + eps));
        new_mean[i] = m;
        new_square[i] = v;
    }
}
