// The rows of `table` (rows x columns) that `count` ids name, and the adjoint.
//
// Idea: ids repeat, so the adjoint must add, and atomics would add in no fixed order. Instead each
// row of the result has one owner, a warp that goes through the ids in order, 32 at a time, and
// adds those rows of the cotangent that are its own. A small table would keep few warps busy, so
// the ids are then cut into slices, each with a table of its own, and `column_sums` adds those up.
//
// Traffic: the forward kernel reads and writes count rows. The adjoint reads count rows and writes
// each table; its additions and the ids, which every owner reads, are mostly served by the cache.

template <int N>
__device__ inline void look_up(
    real* out, const real* table, const i64* ids, i64 count, i64 rows, i64 columns) {
    const i64 c = N * grid_x();
    for (i64 i = grid_y(); c < columns && i < count; i += grid_height()) {
        const i64 id = ids[i];
        if (0 <= id && id < rows) store(out + i * columns + c, load<N>(table + id * columns + c));
    }
}

extern "C" __global__ void embedding(
    real* out, const real* table, const i64* ids, i64 count, i64 rows, i64 columns, int width) {
    if (width == PACK) look_up<PACK>(out, table, ids, count, rows, columns);
    else look_up<1>(out, table, ids, count, rows, columns);
}

// One bit for each lane of the warp, set where `holds` is true.
__device__ inline unsigned lanes_where(bool holds) {
    unsigned lanes = unsigned(holds) << threadIdx.x;
    for (int gap = WARP / 2; gap > 0; gap /= 2) lanes |= __shfl_xor_sync(ALL_LANES, lanes, gap);
    return lanes;
}

// A lane keeps to the same columns throughout, so no element is ever touched by two threads.
template <int N>
__device__ inline void add_rows(
    real* sums, const real* d_out, const i64* ids, i64 count, i64 rows, i64 columns, i64 length,
    int slices, int owners) {
    const int warp = blockIdx.x * blockDim.y + threadIdx.y;
    const int owner = warp % owners, slice = warp / owners;
    if (slice >= slices) return;
    real* table = sums + slice * rows * columns;
    for (i64 r = owner; r < rows; r += owners) {
        for (i64 c = N * threadIdx.x; c < columns; c += N * WARP) {
            store(table + r * columns + c, Pack<N>{});
        }
    }
    const i64 end = min(count, (slice + 1) * length);
    for (i64 first = slice * length; first < end; first += WARP) {
        const i64 id = first + threadIdx.x < end ? ids[first + threadIdx.x] : -1;
        unsigned own = lanes_where(0 <= id && id < rows && (id & (owners - 1)) == owner);
        for (i64 i = first; own; ++i, own >>= 1) {
            if (!(own & 1)) continue;
            real* row = table + ids[i] * columns;
            for (i64 c = N * threadIdx.x; c < columns; c += N * WARP) {
                const Pack<N> part = load<N>(d_out + i * columns + c);
                Pack<N> sum = load<N>(row + c);
                for (int n = 0; n < N; ++n) sum.at[n] += part.at[n];
                store(row + c, sum);
            }
        }
    }
}

// `sums` is slices x rows x columns, a slice has `length` ids, `owners` is a power of two, and a
// block is one warp wide.
extern "C" __global__ void embedding_adjoint(
    real* sums, const real* d_out, const i64* ids, i64 count, i64 rows, i64 columns, i64 length,
    int slices, int owners, int width) {
    if (width == PACK) {
        add_rows<PACK>(sums, d_out, ids, count, rows, columns, length, slices, owners);
    } else {
        add_rows<1>(sums, d_out, ids, count, rows, columns, length, slices, owners);
    }
}
