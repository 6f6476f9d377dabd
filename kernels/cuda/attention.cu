// softmax(factor * q k^T + mask) v for stacks of short sequences, and its adjoint.
//
// Idea: blockDim.x threads own one row, and keep 64 bytes each of it and of its running sum in
// registers. The rows that it meets pass through shared memory a tile at a time, so no score ever
// leaves the registers. The softmax runs online: when a chunk of keys raises the largest score,
// the sums so far shrink to match. The adjoint computes the weights again, in two kernels, so
// that every sum has one owner and no atomics are needed. In the first a row is a query, which
// also leaves its Summary. In the second a row is a key and its value.
//
// All rows of a warp read the same row of a tile, and the threads of a row read adjacent packs of
// it, so each read is one broadcast with no bank conflict. A causal row skips the chunks that are
// hidden from its whole warp.
//
// Traffic: the owned rows are read and written once. The others are read once for each block of
// owned rows, from L2 after the first.
//
// Blocks have at most 128 threads. The launch bounds are those at which ptxas spills no register.

constexpr int SLICE = 4;   // packs of a row in one thread: _SLICE_BYTES in attention.py
constexpr int CHUNK = 4;   // rows of a tile that are taken together, to hide latency
constexpr int TILE = 512;  // packs, which is whole chunks for any blockDim.x

// The arguments that every kernel ends in. `mask_arguments` in softmax.py describes the last six.
// Matrices are small, so offsets within one are 32-bit.
struct Problem {
    const real *q, *k, *v;
    i64 matrices;
    int queries, keys, key_width, value_width, width;
    real factor;
    bool causal;
    const real* mask;
    i64 repeat, count;
    int matrix_step, row_step, column_step;
};

// One matrix of a stack. Beyond its rows and columns it reads as zeros.
struct Matrix {
    const real* values;
    int rows, columns;
    bool is_packed;

    __device__ Matrix(const real* stack, i64 number, int rows, int columns, int width)
        : values(stack + number * rows * columns), rows(rows), columns(columns),
          is_packed(width > 1) {}

    __device__ Pack<PACK> pack(int row, int number) const {
        Pack<PACK> result = {};
        const int column = number * PACK;
        if (row >= rows || column >= columns) return result;
        const real* from = values + (row * columns + column);
        if (is_packed) return load<PACK>(from);
#pragma unroll
        for (int n = 0; n < PACK; ++n) {
            if (column + n < columns) result.at[n] = from[n];
        }
        return result;
    }
};

// A thread's part of a row: the packs threadIdx.x, threadIdx.x + blockDim.x, and so on.
struct Slice {
    Pack<PACK> packs[SLICE];

    // Calls `visit(element, i, n)` for element n of each pack i.
    template <typename Visit>
    __device__ void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < SLICE; ++i) {
#pragma unroll
            for (int n = 0; n < PACK; ++n) visit(packs[i].at[n], i, n);
        }
    }

    __device__ real dot(const Slice& other) {
        real total = 0;
        each([&](real x, int i, int n) { total += x * other.packs[i].at[n]; });
        return total;
    }

    __device__ void add(real weight, const Slice& other) {
        each([&](real& x, int i, int n) { x += weight * other.packs[i].at[n]; });
    }

    // Stores the slice, times `factor`, in a row of a matrix that is shaped `like` another.
    __device__ void write(real* stack, i64 number, const Matrix& like, int row, real factor) {
        if (row >= like.rows) return;
        real* to = stack + (number * like.rows + row) * like.columns;
        each([&](real& x, int i, int n) {
            const int column = (i * blockDim.x + threadIdx.x) * PACK + n;
            x = scale(x, factor);
            if (column >= like.columns) return;
            if (!like.is_packed) to[column] = x;
            else if (n == PACK - 1) store(to + column - n, packs[i]);
        });
    }
};

__device__ inline Slice slice_of(const Matrix& matrix, int row) {
    Slice slice;
#pragma unroll
    for (int i = 0; i < SLICE; ++i) slice.packs[i] = matrix.pack(row, i * blockDim.x + threadIdx.x);
    return slice;
}

// A query's weights are exp(score - shift) * inverse, and `mean` is their cotangents' mean under
// them. A single logarithm would not do: beside a shift like -1e9 the total is rounded away.
struct Summary {
    real shift, inverse, mean;
};

__shared__ Pack<PACK> tiles[2][TILE];
__shared__ Summary tile_of_summaries[TILE / SLICE];

__device__ inline Slice staged(int tile, int row) {
    Slice slice;
#pragma unroll
    for (int i = 0; i < SLICE; ++i) {
        slice.packs[i] = tiles[tile][(row * SLICE + i) * blockDim.x + threadIdx.x];
    }
    return slice;
}

// Stages rows `begin` to `end` of `a` in tile 0 and of `b` in tile 1, with any summaries, and calls
// `visit(row, its place in the tiles)` for the first row of each chunk. The whole block must call.
template <typename Visit>
__device__ inline void each_chunk(
    const Matrix& a, const Matrix& b, const Summary* summaries, int begin, int end, Visit visit) {
    const int capacity = TILE / (SLICE * blockDim.x);
    for (int first = begin; first < end; first += capacity) {
        const int rows = min(capacity, (end - first + CHUNK - 1) / CHUNK * CHUNK);
        __syncthreads();  // other warps may still be reading the tiles
#pragma unroll 2
        for (int piece = threadIdx.y; piece < rows * SLICE; piece += blockDim.y) {
            const int row = first + piece / SLICE, pack = piece % SLICE * blockDim.x + threadIdx.x;
            tiles[0][piece * blockDim.x + threadIdx.x] = a.pack(row, pack);
            tiles[1][piece * blockDim.x + threadIdx.x] = b.pack(row, pack);
        }
#pragma unroll 1
        for (int row = threadIdx.y; summaries && !threadIdx.x && row < rows; row += blockDim.y) {
            tile_of_summaries[row] = first + row < a.rows ? summaries[first + row] : Summary();
        }
        __syncthreads();
#pragma unroll 1
        for (int place = 0; place < rows; place += CHUNK) visit(first + place, place);
    }
}

// Gives each thread of a row the products of the whole row with a chunk of a tile.
__device__ inline void products(real (&out)[CHUNK], Slice& own, int tile, int place) {
#pragma unroll
    for (int j = 0; j < CHUNK; ++j) out[j] = own.dot(staged(tile, place + j));
    for (int gap = blockDim.x / 2; gap > 0; gap /= 2) {
#pragma unroll
        for (int j = 0; j < CHUNK; ++j) out[j] += __shfl_xor_sync(ALL_LANES, out[j], gap);
    }
}

// One matrix of each stack, and the rows of it that this block and this thread own.
struct Task {
    const Problem& p;
    i64 number;
    int first, row;
    Matrix q, k, v;
    const real* mask;

    __device__ Task(const Problem& p, i64 number, int first)
        : p(p), number(number), first(first), row(first + threadIdx.y),
          q(p.q, number, p.queries, p.key_width, p.width),
          k(p.k, number, p.keys, p.key_width, p.width),
          v(p.v, number, p.keys, p.value_width, p.width),
          mask(p.mask ? p.mask + number / p.repeat % p.count * p.matrix_step : nullptr) {}

    __device__ Matrix like_result(const real* stack) const {
        return Matrix(stack, number, p.queries, p.value_width, p.width);
    }

    // The bits in which the rows of one warp differ.
    __device__ static int within_warp() { return WARP / blockDim.x - 1; }

    // The fma is spelled out so that all three kernels round a score alike.
    __device__ real score(real product, int query, int key) const {
        if (query >= p.queries || key >= p.keys || (p.causal && key > query)) {
            return minus_infinity();
        }
        return fma(product, p.factor, mask ? mask[query * p.row_step + key * p.column_step] : 0);
    }
};

template <typename Work>
__device__ inline void each_task(const Problem& p, int rows, Work work) {
    const int blocks = (rows + blockDim.y - 1) / blockDim.y;
    for (i64 task = blockIdx.x; task < p.matrices * blocks; task += gridDim.x) {
        work(Task(p, task / blocks, task % blocks * blockDim.y));
    }
}

// Runs this thread's query over the keys. `gather(weights, place)` adds each chunk to `sum`, which
// in the end lacks only the summary's inverse. A query that sees no key has an inverse of zero.
template <typename Gather>
__device__ inline Summary sweep_keys(const Task& t, Slice& sum, Gather gather) {
    Slice query = slice_of(t.q, t.row);
    real largest = minus_infinity(), shift = 0, total = 0;
    const int end = t.p.causal ? min(t.p.keys, t.first + (int)blockDim.y) : t.p.keys;
    each_chunk(t.k, t.v, nullptr, 0, end, [&](int key, int place) {
        if (t.p.causal && key > (t.row | t.within_warp())) return;
        real weights[CHUNK];
        products(weights, query, 0, place);
        const real before = largest;
#pragma unroll
        for (int j = 0; j < CHUNK; ++j) {
            weights[j] = t.score(weights[j], t.row, key + j);
            largest = fmax(largest, weights[j]);
        }
        const real shrink = before == largest ? real(1) : exp(before - largest);
        shift = largest == minus_infinity() ? real(0) : largest;
        total *= shrink;
        sum.each([&](real& x, int, int) { x *= shrink; });
#pragma unroll
        for (int j = 0; j < CHUNK; ++j) total += weights[j] = exp(weights[j] - shift);
        gather(weights, place);
    });
    return {shift, total == 0 ? real(0) : 1 / total, 0};
}

extern "C" __global__ void __launch_bounds__(256) attention(
    real* out, const real* q, const real* k, const real* v, i64 matrices, int queries, int keys,
    int key_width, int value_width, int width, real factor, bool causal, const real* maybe_mask,
    i64 repeat, i64 count, int matrix_step, int row_step, int column_step) {
    const Problem p = {q, k, v, matrices, queries, keys, key_width, value_width, width, factor,
                       causal, maybe_mask, repeat, count, matrix_step, row_step, column_step};
    each_task(p, queries, [&](const Task& t) {
        Slice sum = {};
        const Summary summary = sweep_keys(t, sum, [&](real (&weights)[CHUNK], int place) {
#pragma unroll
            for (int j = 0; j < CHUNK; ++j) sum.add(weights[j], staged(1, place + j));
        });
        sum.write(out, t.number, t.like_result(out), t.row, summary.inverse);
    });
}

// With w the weights, the scores' cotangent is w * (g v^T - mean), and mean is g . result.
extern "C" __global__ void __launch_bounds__(384) attention_to_queries(
    real* d_q, real* summaries, const real* g, const real* result, const real* q, const real* k,
    const real* v, i64 matrices, int queries, int keys, int key_width, int value_width, int width,
    real factor, bool causal, const real* maybe_mask, i64 repeat, i64 count, int matrix_step,
    int row_step, int column_step) {
    const Problem p = {q, k, v, matrices, queries, keys, key_width, value_width, width, factor,
                       causal, maybe_mask, repeat, count, matrix_step, row_step, column_step};
    each_task(p, queries, [&](const Task& t) {
        Slice sum = {}, cotangent = slice_of(t.like_result(g), t.row);
        real mean = 0;
        slice_of(t.like_result(result), t.row).each([&](real x, int i, int n) {
            mean += scale(cotangent.packs[i].at[n], x);
        });
        for (int gap = blockDim.x / 2; gap > 0; gap /= 2) {
            mean += __shfl_xor_sync(ALL_LANES, mean, gap);
        }
        Summary summary = sweep_keys(t, sum, [&](real (&weights)[CHUNK], int place) {
            real d_weights[CHUNK];
            products(d_weights, cotangent, 1, place);
#pragma unroll
            for (int j = 0; j < CHUNK; ++j) {
                sum.add(scale(d_weights[j] - mean, weights[j]), staged(0, place + j));
            }
        });
        sum.write(d_q, t.number, t.q, t.row, summary.inverse * factor);
        summary.mean = mean;
        if (t.row < queries && !threadIdx.x) {
            ((Summary*)summaries)[t.number * queries + t.row] = summary;
        }
    });
}

extern "C" __global__ void __launch_bounds__(256) attention_to_keys(
    real* d_k, real* d_v, const real* summaries, const real* g, const real* q, const real* k,
    const real* v, i64 matrices, int queries, int keys, int key_width, int value_width, int width,
    real factor, bool causal, const real* maybe_mask, i64 repeat, i64 count, int matrix_step,
    int row_step, int column_step) {
    const Problem p = {q, k, v, matrices, queries, keys, key_width, value_width, width, factor,
                       causal, maybe_mask, repeat, count, matrix_step, row_step, column_step};
    each_task(p, keys, [&](const Task& t) {
        Slice key = slice_of(t.k, t.row), value = slice_of(t.v, t.row), to_key = {}, to_value = {};
        const auto visit = [&](int query, int place) {
            if (causal && query + CHUNK <= (t.row & ~t.within_warp())) return;
            real scores[CHUNK], d_weights[CHUNK];
            products(scores, key, 0, place);
            products(d_weights, value, 1, place);
#pragma unroll
            for (int j = 0; j < CHUNK; ++j) {
                const Summary s = tile_of_summaries[place + j];
                const real weight = exp(t.score(scores[j], query + j, t.row) - s.shift) * s.inverse;
                to_key.add(scale(d_weights[j] - s.mean, weight), staged(0, place + j));
                to_value.add(weight, staged(1, place + j));
            }
        };
        const Summary* ours = (const Summary*)summaries + t.number * queries;
        each_chunk(t.q, t.like_result(g), ours, causal ? t.first : 0, queries, visit);
        to_key.write(d_k, t.number, t.k, t.row, factor);
        to_value.write(d_v, t.number, t.v, t.row, 1);
    });
}
