// What every kernel file may use. The launcher puts it in front of each, after a typedef that
// makes `real` float or double. There are no includes, since NVRTC has no standard headers.
//
// Rules for all kernels:
// - A block is whole warps, and each of its dimensions is a power of two.
// - Offsets are 64-bit. Sums run in an order that the shapes alone decide, never by atomics.
// - No pointer is __restrict__: an output may be the same buffer as the matching input.

typedef long long i64;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr int MAX_WARPS = 32;  // in a block
constexpr unsigned ALL_LANES = 0xffffffffu;

// This thread's position along one axis of the grid, and the number of threads along it.
__device__ inline i64 grid_x() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline i64 grid_y() { return (i64)blockIdx.y * blockDim.y + threadIdx.y; }
__device__ inline i64 grid_width() { return (i64)gridDim.x * blockDim.x; }
__device__ inline i64 grid_height() { return (i64)gridDim.y * blockDim.y; }

// N adjacent elements, moved by one access. A kernel that takes `int width` from `pack_width` is
// a template on N, and calls it with PACK or with 1.
[[maybe_unused]] constexpr int PACK = 16 / sizeof(real);

template <int N>
struct alignas(N * sizeof(real)) Pack {
    real at[N];
};

template <int N>
__device__ inline Pack<N> load(const real* from) { return *(const Pack<N>*)from; }

template <int N>
__device__ inline void store(real* to, const Pack<N>& values) { *(Pack<N>*)to = values; }

// A list that is passed by value, so that a launch on many arrays needs no copy to the device.
template <typename T>
struct Table {
    T at[48];  // TABLE in cuda_launch.py
};

// The product in which zero times anything is zero.
__device__ inline real scale(real x, real y) {
    const real product = x * y;
    return product != product && (x == 0 || y == 0) ? real(0) : product;
}

struct Sum {
    __device__ real operator()(real a, real b) const { return a + b; }
};

// Passes over a NaN.
struct Largest {
    __device__ real operator()(real a, real b) const { return fmax(a, b); }
};

__shared__ real of_warp[MAX_WARPS];  // outside the template, so that all folds use one array

// Folds `value` over the threads that share threadIdx.y, and gives each of them the result.
// Every thread of the block must call it. Above one warp a row, the block must be a single row.
template <typename Fold>
__device__ inline real fold_along_x(real value, Fold fold) {
    const int width = blockDim.x;
    for (int gap = (width < WARP ? width : WARP) / 2; gap > 0; gap /= 2) {
        value = fold(value, __shfl_xor_sync(ALL_LANES, value, gap));
    }
    if (width <= WARP) return value;

    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < width / WARP; ++warp) value = fold(value, of_warp[warp]);
    __syncthreads();  // the next call writes of_warp again
    return value;
}

// Sums `value` over the threads that share threadIdx.x. Only threadIdx.y == 0 gets the result.
// Every thread of the block must call it, once in a kernel, and blockDim.x is at most one warp.
__device__ inline real sum_along_y(real value) {
    __shared__ real of_lane[MAX_WARPS][WARP];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (int gap = blockDim.x; gap < WARP; gap *= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, gap);
    }
    of_lane[thread / WARP][thread % WARP] = value;
    __syncthreads();
    if (threadIdx.y == 0) {
        const int warps = blockDim.x * blockDim.y / WARP;
        for (int warp = 1; warp < warps; ++warp) value += of_lane[warp][thread];
    }
    return value;
}

