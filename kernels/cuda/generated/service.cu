// The two kernels that every plan shares. Blocks have 256 threads.

typedef long long i64;
typedef unsigned long long u64;

// Copies up to 48 buffers in one launch, unless a guard has failed. Each block takes one chunk.
// Traffic: each byte is read once and written once, 16 at a time where both ends allow.

constexpr i64 CHUNK = 16384;  // bytes

struct Copies {
    struct {
        char* to;
        const char* from;
        i64 bytes, blocks_so_far;  // the blocks of this copy and of those before it
    } at[48];
};

struct alignas(16) Wide {
    u64 halves[2];
};

template <typename T>
__device__ inline void move(char* __restrict__ to, const char* __restrict__ from, int bytes) {
    const int whole = bytes / sizeof(T);
#pragma unroll 4
    for (int i = threadIdx.x; i < whole; i += 256) ((T*)to)[i] = ((const T*)from)[i];
    const int last = whole * sizeof(T) + threadIdx.x;
    if (last < bytes) to[last] = from[last];
}

extern "C" __global__ void __launch_bounds__(256) ta_copy(Copies copies, const int* maybe_failed) {
    if (maybe_failed && *maybe_failed) return;
    int entry = 0;
    while (copies.at[entry].blocks_so_far <= blockIdx.x) ++entry;
    const i64 start = (blockIdx.x - (entry ? copies.at[entry - 1].blocks_so_far : 0)) * CHUNK;
    char* to = copies.at[entry].to + start;
    const char* from = copies.at[entry].from + start;
    const i64 left = copies.at[entry].bytes - start;
    const int bytes = left < CHUNK ? left : CHUNK;
    const u64 both = (u64)to | (u64)from;
    if (both % 16 == 0) move<Wide>(to, from, bytes);
    else if (both % 4 == 0) move<int>(to, from, bytes);
    else move<char>(to, from, bytes);
}

// One pass of a stable sort: merges sorted runs of `width` keys, 16 at a time. A buffer holds
// `count` keys, and then the position that each came from. A thread finds the rank of its key by
// bisecting the other runs, so no two threads write to one place.
// Traffic: 32 bytes a key, and about 15 log2(width) reads from the cache.
extern "C" __global__ void __launch_bounds__(256) ta_merge(
    const i64* __restrict__ from, i64* __restrict__ to, i64 count, i64 width) {
    const i64 at = (i64)blockIdx.x * 256 + threadIdx.x;
    if (at >= count) return;
    const i64 key = from[at], own = at / width * width, first = at / (16 * width) * (16 * width);
    i64 rank = first + (at - own);
    for (i64 run = first; run < first + 16 * width && run < count; run += width) {
        if (run == own) continue;
        i64 low = run, high = run + width < count ? run + width : count;
        while (low < high) {
            const i64 middle = (low + high) / 2;
            if (from[middle] < key || (from[middle] == key && run < own)) low = middle + 1;
            else high = middle;
        }
        rank += low - run;
    }
    to[rank] = key;
    to[count + rank] = from[count + at];
}
