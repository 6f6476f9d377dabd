// Batch norm of each channel of `x` (samples x channels x positions), and its adjoint.
//
// Idea: a thread keeps one channel, and the threads along y of the whole grid share that
// channel's elements, so few channels still fill the device. A block is just wide enough for a
// warp to cover adjacent addresses: 32 channels for one position, one channel for many. A first
// kernel leaves a partial result for each block. In the second, every block merges those of its
// channels, in the same order, and goes on to its own elements. Where one block covers a channel,
// the second kernel does it all. Moments are merged as (count, mean, squared distances from the
// mean), so a large mean costs no digits.
//
// Traffic: training reads `x` twice and writes the result; given statistics, it is read once. The
// adjoint reads `x` and the cotangent twice, and writes once. Second reads often come from cache.

constexpr int BLOCK_WARPS = 8;  // at most, which the launch bounds enforce

struct Batch {
    i64 samples, channels, positions;
};

// Calls `visit` with the offset of each pack that this thread takes, with no division in the loop.
template <int N, typename Visit>
__device__ inline void each_pack(Batch batch, Visit visit) {
    if (grid_x() >= batch.channels) return;
    const i64 first = grid_y() * N, step = grid_height() * N, run = batch.positions;
    const i64 sample = batch.channels * run, end = batch.samples * sample;
    const i64 leap = step / run * sample, advance = step % run;
    i64 start = first / run * sample + grid_x() * run, position = first % run;
    while (start < end) {
        visit(start + position);
        start += leap, position += advance;
        if (position >= run) start += sample, position -= run;
    }
}

// A channel's count, its mean, and the sum of its squared distances from that.
struct Moments {
    static constexpr int SIZE = 3;
    real at[SIZE];

    __device__ Moments with(const Moments& other) const {
        if (other.at[0] == 0) return *this;
        if (at[0] == 0) return other;
        const real count = at[0] + other.at[0], share = other.at[0] / count;
        const real gap = other.at[1] - at[1];
        return {{count, at[1] + gap * share, at[2] + other.at[2] + gap * gap * at[0] * share}};
    }
};

// The sums of a channel's cotangent times the standardised `x`, and of the cotangent alone.
struct Sums {
    static constexpr int SIZE = 2;
    real at[SIZE];

    __device__ Sums with(const Sums& other) const {
        return {{at[0] + other.at[0], at[1] + other.at[1]}};
    }
};

// Merges `own` over the threads that share threadIdx.x, and gives each of them the same result.
// Every thread of the block must call it, once in a kernel.
template <typename Part>
static __device__ inline Part merge_along_y(Part own) {
    __shared__ Part of_lane[BLOCK_WARPS][WARP];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (int gap = blockDim.x; gap < WARP; gap *= 2) {
        Part other;
        for (int k = 0; k < Part::SIZE; ++k) {
            other.at[k] = __shfl_xor_sync(ALL_LANES, own.at[k], gap);
        }
        own = own.with(other);
    }
    of_lane[thread / WARP][thread % WARP] = own;
    __syncthreads();
    own = of_lane[0][threadIdx.x];
    const int warps = blockDim.x * blockDim.y / WARP;
    for (int warp = 1; warp < warps; ++warp) own = own.with(of_lane[warp][threadIdx.x]);
    return own;
}

// `parts` is gridDim.y x channels x Part::SIZE.
template <typename Part>
__device__ inline void leave_part(real* parts, Part own, i64 channels) {
    own = merge_along_y(own);
    if (grid_x() >= channels || threadIdx.y) return;
    real* to = parts + (blockIdx.y * channels + grid_x()) * Part::SIZE;
    for (int k = 0; k < Part::SIZE; ++k) to[k] = own.at[k];
}

// Returns this thread's share of what `leave_part` left.
template <typename Part>
__device__ inline Part take_parts(const real* parts, i64 channels) {
    Part own = {};
    for (int block = threadIdx.y; grid_x() < channels && block < gridDim.y; block += blockDim.y) {
        const real* from = parts + (block * channels + grid_x()) * Part::SIZE;
        Part other;
        for (int k = 0; k < Part::SIZE; ++k) other.at[k] = from[k];
        own = own.with(other);
    }
    return own;
}

// The running mean is kept as a distance from the thread's first element, where it has all its
// digits to move in.
template <int N>
__device__ inline Moments own_moments(const real* x, Batch batch) {
    Moments own = {};
    real first = 0;
    each_pack<N>(batch, [&](i64 at) {
        const Pack<N> values = load<N>(x + at);
        if (own.at[0] == 0) first = values.at[0];
        real mean = 0, squares = 0;
        for (int k = 0; k < N; ++k) mean += (values.at[k] - first) / N;
        for (int k = 0; k < N; ++k) {
            const real distance = values.at[k] - first - mean;
            squares += distance * distance;
        }
        own = own.with({{real(N), mean, squares}});
    });
    own.at[1] += first;
    return own;
}

__device__ inline Moments own_moments(const real* x, Batch batch, int width) {
    return width == 1 ? own_moments<1>(x, batch) : own_moments<PACK>(x, batch);
}

extern "C" __global__ void __launch_bounds__(256) batch_norm_moments(
    real* parts, const real* x, i64 samples, i64 channels, i64 positions, int width) {
    leave_part(parts, own_moments(x, {samples, channels, positions}, width), channels);
}

template <int N>
__device__ inline void shift_and_scale(
    real* out, const real* x, real mean, real gain, real bias, Batch batch) {
    each_pack<N>(batch, [&](i64 at) {
        Pack<N> values = load<N>(x + at);
        for (int k = 0; k < N; ++k) values.at[k] = (values.at[k] - mean) * gain + bias;
        store(out + at, values);
    });
}

__device__ inline void normalize_channel(
    real* out, const real* x, real mean, real variance, const real* maybe_weight,
    const real* maybe_bias, real eps, Batch batch, int width) {
    const real gain = (maybe_weight ? maybe_weight[grid_x()] : real(1)) / sqrt(variance + eps);
    const real bias = maybe_bias ? maybe_bias[grid_x()] : real(0);
    if (width == 1) shift_and_scale<1>(out, x, mean, gain, bias, batch);
    else shift_and_scale<PACK>(out, x, mean, gain, bias, batch);
}

extern "C" __global__ void __launch_bounds__(256) batch_norm(
    real* out, real* means, real* variances, const real* maybe_parts, const real* x,
    const real* maybe_weight, const real* maybe_bias, real eps, i64 samples, i64 channels,
    i64 positions, int width) {
    const Batch batch = {samples, channels, positions};
    const Moments all = merge_along_y(
        maybe_parts ? take_parts<Moments>(maybe_parts, channels) : own_moments(x, batch, width));
    if (grid_x() >= channels) return;
    const real mean = all.at[1], variance = all.at[2] / all.at[0];
    if (grid_y() == 0) means[grid_x()] = mean, variances[grid_x()] = variance;
    normalize_channel(out, x, mean, variance, maybe_weight, maybe_bias, eps, batch, width);
}

extern "C" __global__ void __launch_bounds__(256) frozen_batch_norm(
    real* out, const real* x, const real* means, const real* variances, const real* maybe_weight,
    const real* maybe_bias, real eps, i64 samples, i64 channels, i64 positions, int width) {
    const i64 c = grid_x();
    if (c >= channels) return;
    const Batch batch = {samples, channels, positions};
    normalize_channel(out, x, means[c], variances[c], maybe_weight, maybe_bias, eps, batch, width);
}

// How this thread's channel was standardised.
struct Standard {
    real mean, factor;

    __device__ Standard(const real* means, const real* variances, real eps, i64 channels) {
        const i64 c = grid_x() < channels ? grid_x() : 0;
        mean = means[c], factor = 1 / sqrt(variances[c] + eps);
    }
    __device__ real operator()(real x) const { return (x - mean) * factor; }
};

template <int N>
__device__ inline Sums own_sums(const real* d_out, const real* x, Standard standard, Batch batch) {
    Sums own = {};
    each_pack<N>(batch, [&](i64 at) {
        const Pack<N> g = load<N>(d_out + at), values = load<N>(x + at);
        for (int k = 0; k < N; ++k) {
            own = own.with({{scale(g.at[k], standard(values.at[k])), g.at[k]}});
        }
    });
    return own;
}

__device__ inline Sums own_sums(
    const real* d_out, const real* x, Standard standard, Batch batch, int width) {
    if (width == 1) return own_sums<1>(d_out, x, standard, batch);
    return own_sums<PACK>(d_out, x, standard, batch);
}

extern "C" __global__ void __launch_bounds__(256) batch_norm_sums(
    real* parts, const real* d_out, const real* x, const real* means, const real* variances,
    real eps, i64 samples, i64 channels, i64 positions, int width) {
    const Standard standard(means, variances, eps, channels);
    const Batch batch = {samples, channels, positions};
    leave_part(parts, own_sums(d_out, x, standard, batch, width), channels);
}

// The cotangent of `x` is `gain` times what is left of the result's without its mean (`level`)
// and its component `along` the standardised `x`.
template <int N>
__device__ inline void pull_channel(
    real* d_x, const real* d_out, const real* x, Standard standard, real level, real along,
    real gain, Batch batch) {
    each_pack<N>(batch, [&](i64 at) {
        Pack<N> g = load<N>(d_out + at);
        if (along != 0) {
            const Pack<N> values = load<N>(x + at);
            for (int k = 0; k < N; ++k) g.at[k] -= scale(standard(values.at[k]), along);
        }
        for (int k = 0; k < N; ++k) g.at[k] = scale(g.at[k] - level, gain);
        store(d_x + at, g);
    });
}

// Statistics that are `frozen` were given, and did not come from `x`.
extern "C" __global__ void __launch_bounds__(256) batch_norm_adjoint(
    real* d_x, real* d_weight, real* d_bias, const real* maybe_parts, const real* d_out,
    const real* x, const real* means, const real* variances, const real* maybe_weight, real eps,
    int frozen, i64 samples, i64 channels, i64 positions, int width) {
    const Batch batch = {samples, channels, positions};
    const Standard standard(means, variances, eps, channels);
    const Sums all = merge_along_y(
        maybe_parts ? take_parts<Sums>(maybe_parts, channels)
                    : own_sums(d_out, x, standard, batch, width));
    const i64 c = grid_x();
    if (c >= channels) return;
    if (grid_y() == 0) d_weight[c] = all.at[0], d_bias[c] = all.at[1];
    const real count = real(samples * positions);
    const real along = frozen ? real(0) : all.at[0] / count;
    const real level = frozen ? real(0) : all.at[1] / count;
    const real gain = scale(maybe_weight ? maybe_weight[c] : real(1), standard.factor);
    if (width == 1) pull_channel<1>(d_x, d_out, x, standard, level, along, gain, batch);
    else pull_channel<PACK>(d_x, d_out, x, standard, level, along, gain, batch);
}
