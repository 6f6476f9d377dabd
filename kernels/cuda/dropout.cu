// Dropout of `size` elements, which is also its own adjoint, and the mask alone.
//
// Idea: the mask is never stored. It is a pure function of the state (a 128-bit key and a count of
// draws), which is read from device memory, so a recorded launch follows it. A thread computes one
// block of Philox-4x64-10, the very block that numpy.random.Philox gives at that position, and
// spends its 32-bit halves on eight adjacent elements.
//
// Traffic: one array read and one written.

constexpr int WORDS = 8;

struct Block {
    u64 word[4];

    __device__ bool keeps(int element, u64 threshold) const {
        return unsigned(word[element / 2] >> 32 * (element % 2)) >= threshold;
    }
};

__device__ inline Block philox(const u64* state, i64 position) {
    constexpr u64 FIRST = 0xD2E7470EE14C6C93ull, SECOND = 0xCA5A826395121157ull;
    u64 key0 = state[0], key1 = state[1];
    Block x = {{u64(position) + 1, 0, 0, state[2]}};  // NumPy counts before it computes
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        x = {{__umul64hi(SECOND, x.word[2]) ^ x.word[1] ^ key0, SECOND * x.word[2],
              __umul64hi(FIRST, x.word[0]) ^ x.word[3] ^ key1, FIRST * x.word[0]}};
        key0 += 0x9E3779B97F4A7C15ull;
        key1 += 0xBB67AE8584CAA73Bull;
    }
    return x;
}

template <int N>
__device__ inline void drop(
    real* out, const real* x, const u64* state, i64 size, u64 threshold, real gain) {
    for (i64 first = WORDS * grid_x(); first < size; first += WORDS * grid_width()) {
        Pack<N> values[WORDS / N] = {};
#pragma unroll
        for (int p = 0; p < WORDS / N; ++p) {  // the loads are under way while Philox runs
            if (first + p * N < size) values[p] = load<N>(x + first + p * N);
        }
        const Block block = philox(state, first / WORDS);
#pragma unroll
        for (int p = 0; p < WORDS / N; ++p) {
#pragma unroll
            for (int n = 0; n < N; ++n) {
                values[p].at[n] = block.keeps(p * N + n, threshold) ? values[p].at[n] * gain : 0;
            }
            if (first + p * N < size) store(out + first + p * N, values[p]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(256) dropout(
    real* out, const real* x, const u64* state, i64 size, u64 threshold, real gain, int width) {
    if (width == PACK) drop<PACK>(out, x, state, size, threshold, gain);
    else drop<1>(out, x, state, size, threshold, gain);
}

extern "C" __global__ void dropout_mask(bool* out, const u64* state, i64 size, u64 threshold) {
    for (i64 first = WORDS * grid_x(); first < size; first += WORDS * grid_width()) {
        const Block block = philox(state, first / WORDS);
#pragma unroll
        for (int n = 0; n < WORDS; ++n) {
            if (first + n < size) out[first + n] = block.keeps(n, threshold);
        }
    }
}
