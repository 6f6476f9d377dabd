// What every kernel file may use. The launcher puts it in front of each, after a typedef that
// makes `real` float or double. There are no includes, since NVRTC has no standard headers.
//
// Rules for all kernels:
// - A block is whole warps, and each of its dimensions is a power of two.
// - Offsets are 64-bit. Sums run in an order that the shapes alone decide, never by atomics.
// - No pointer is __restrict__: an output may be the same buffer as the matching input.

typedef long long i64;
typedef unsigned long long u64;

[[maybe_unused]] constexpr int WARP = 32;
constexpr int MAX_WARPS = 32;  // in a block
[[maybe_unused]] constexpr unsigned ALL_LANES = 0xffffffffu;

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

template <int N>
__device__ inline Pack<N> load_or(const real* maybe_from, i64 at, real otherwise) {
    if (maybe_from) return load<N>(maybe_from + at);
    Pack<N> values;
    for (int k = 0; k < N; ++k) values.at[k] = otherwise;
    return values;
}

// Calls `work(row, inside)` for each row that this thread shares with the others along x. Threads
// past the last row get row 0 and are not `inside`: they write nothing, but must join the folds.
template <typename Work>
__device__ inline void each_row(i64 rows, Work work) {
    for (i64 top = (i64)blockIdx.x * blockDim.y; top < rows; top += (i64)gridDim.x * blockDim.y) {
        const bool inside = top + threadIdx.y < rows;
        work(inside ? top + threadIdx.y : 0, inside);
    }
}

[[maybe_unused]] constexpr int HELD = 4;  // packs: HELD in grids.py

// A thread's part of a row, in packs of N. `read(column)` gives one. The first few stay in
// registers between the passes, and any others are read again.
template <int N, typename Read>
struct RowPart {
    Pack<N> held[HELD];
    Read read;
    i64 columns;

    __device__ RowPart(i64 columns, Read read) : read(read), columns(columns) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            held[i] = column(i) < columns ? read(column(i)) : Pack<N>();
        }
    }

    __device__ static int column(int slot) { return (slot * blockDim.x + threadIdx.x) * N; }

    __device__ Pack<N> at(i64 c, int slot) const { return slot >= 0 ? held[slot] : read(c); }

    // Calls `visit(pack, column, slot)`. A pack that is not held has slot -1, and loses any change.
    template <typename Visit>
    __device__ void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            if (column(i) < columns) visit(held[i], column(i), i);
        }
#pragma unroll 1
        for (i64 c = column(HELD); c < columns; c += blockDim.x * N) {
            Pack<N> pack = read(c);
            visit(pack, c, -1);
        }
    }
};

// Returns this thread's part of a row whose elements lie `step` apart.
template <int N>
__device__ inline auto part_of(const real* row, i64 columns, i64 step = 1) {
    const auto read = [=](i64 c) { return load<N>(row + c * step); };
    return RowPart<N, decltype(read)>(columns, read);
}

// A list that is passed by value, so that a launch on many arrays needs no copy to the device.
template <typename T>
struct Table {
    T at[48];  // TABLE in cuda_launch.py
};

__device__ inline real minus_infinity() { return -1.0f / 0.0f; }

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

// Sums `own` over the threads that share threadIdx.x. Only threadIdx.y == 0 gets the result. Every
// thread of the block must call it. Unless that is a single row, it is at most one warp wide and
// has at most 1024 / N threads.
template <int N>
static __device__ inline Pack<N> sum_along_y(Pack<N> own) {
    __shared__ Pack<N> of_lane[MAX_WARPS / N][WARP];
    if (blockDim.y == 1) return own;
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll 1
    for (int gap = blockDim.x; gap < WARP; gap *= 2) {
        for (real& value : own.at) value += __shfl_xor_sync(ALL_LANES, value, gap);
    }
    of_lane[thread / WARP][thread % WARP] = own;
    __syncthreads();
    const int warps = threadIdx.y ? 0 : blockDim.x * blockDim.y / WARP;
#pragma unroll 1
    for (int warp = 1; warp < warps; ++warp) {
        for (int k = 0; k < N; ++k) own.at[k] += of_lane[warp][thread].at[k];
    }
    __syncthreads();  // the next call writes of_lane again
    return own;
}

// Writes the `sum_along_y` of `own` at column `c` of `row`, unless that lies past its end.
template <int N>
__device__ inline void write_sum_along_y(real* row, i64 c, i64 columns, Pack<N> own) {
    own = sum_along_y(own);
    if (c >= columns || threadIdx.y) return;
    for (int k = 0; k < N; ++k) row[c + k] = own.at[k];
}
