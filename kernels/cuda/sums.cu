// The sums down the columns of one matrix of partial sums (rows x columns), or of each of two.
//
// Idea: this is the second stage of the adjoints that add over rows, in the fixed order that
// atomics would not give. The matrices are small and in cache, so the cost is latency, and a tall
// one gets narrow blocks, in which many threads share a column.
//
// Traffic: each matrix is read once.

// The grid is a block high for each matrix.
extern "C" __global__ void column_sums(
    real* sums, real* maybe_second_sums, const real* parts, i64 rows, i64 columns) {
    const real* x = parts + blockIdx.y * rows * columns;
    const i64 c = grid_x(), end = c < columns ? rows : 0;
    real sum = 0;
#pragma unroll 4
    for (i64 r = threadIdx.y; r < end; r += blockDim.y) sum += x[r * columns + c];
    write_sum_along_y<1>(blockIdx.y ? maybe_second_sums : sums, c, columns, {{sum}});
}
