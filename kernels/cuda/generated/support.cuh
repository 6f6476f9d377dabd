// What the generated kernels of a plan begin with, before the files in kernels/common.
//
// They are built with --fmad=false, so that their arithmetic is NumPy's bit for bit, but for
// float32 subnormals, which CuPy has flushed to zero. Every block has THREADS threads along x.

#define TA_INLINE __device__ inline
constexpr int THREADS = 256;

// The expressions of the ops are C, where a function with no suffix takes doubles.
TA_INLINE double ta_copysign(double x, double y) { return copysign(x, y); }
#define copysign ta_copysign
#define __builtin_inf() __longlong_as_double(0x7ff0000000000000LL)
#define __builtin_inff() __int_as_float(0x7f800000)
TA_INLINE double ta_lgamma(double x, int*) { return lgamma(x); }
#define lgamma_r ta_lgamma

#define ta_erf erf
#define ta_erff erff
#define ta_exp exp
#define ta_expf expf
#define ta_log log
#define ta_logf logf
#define ta_tanh tanh
#define ta_tanhf tanhf

// Folds `value` over LANES threads that are GAP apart, in an order that those two numbers fix.
// The first of the threads gets the result. Every thread of the block must call it, once.
// Both numbers are powers of two, and GAP is at most a warp.
template <int LANES, int GAP, typename T, typename Fold>
TA_INLINE T ta_fold(T value, Fold fold) {
    constexpr int SPAN = LANES * GAP;
    for (int gap = GAP; gap < SPAN && gap < 32; gap *= 2) {
        value = fold(value, (T)__shfl_xor_sync(0xffffffffu, +value, gap));
    }
    if constexpr (SPAN > 32) {
        __shared__ T of_thread[THREADS];
        of_thread[threadIdx.x] = value;
        __syncthreads();
        if (threadIdx.x % SPAN < GAP) {
            for (int at = 32; at < SPAN; at += 32) value = fold(value, of_thread[threadIdx.x + at]);
        }
    }
    return value;
}
