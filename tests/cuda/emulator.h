// What unmodified CUDA source needs to build for the host. emulator.cpp runs it.
//
// Nothing is included, since parsing <math.h> takes longer than building most kernels.

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
// The library's thread-local block then holds shared memory and nothing else, templates included.
#define __shared__ static thread_local
#define __syncthreads() emulator::barrier(__LINE__)
#define __shfl_xor_sync(lanes, value, gap) emulator::shuffle_xor(lanes, value, gap, __LINE__)

typedef __SIZE_TYPE__ size_t;

struct dim3 {
    unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// What CUDA has built in. As there, `exp` of a float is `expf`.
#define UNARY(name)                  \
    extern "C" double name(double);  \
    extern "C" float name##f(float); \
    inline float name(float x) { return name##f(x); }
#define BINARY(name)                        \
    extern "C" double name(double, double); \
    extern "C" float name##f(float, float); \
    inline float name(float x, float y) { return name##f(x, y); }
UNARY(sqrt) UNARY(cbrt) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(round)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(erf) UNARY(erfc) UNARY(tgamma) UNARY(lgamma)
BINARY(pow) BINARY(hypot) BINARY(atan2) BINARY(fmod) BINARY(copysign) BINARY(nextafter)
BINARY(fmax) BINARY(fmin)
#undef UNARY
#undef BINARY

inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
extern "C" double fma(double, double, double);
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <typename T> bool isnan(T x) { return x != x; }
template <typename T> bool isinf(T x) { return __builtin_isinf(x); }
template <typename T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <typename T> bool signbit(T x) { return __builtin_signbit(x); }
template <typename T> T abs(T x) { return x <= 0 ? 0 - x : x; }
template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

namespace emulator {

void barrier(int line);
unsigned long long exchange(unsigned lanes, unsigned long long bits, int gap, int line);
const char* run_grid(void (*entry)(void**), char* in_shared, const dim3* sizes, void** values,
                     bool descending);

__shared__ char anchor;

// Like the driver, take as many bytes of each argument as the parameter has, whatever they mean.
template <typename T>
T read(const void* bytes) {
    T value;
    __builtin_memcpy(&value, bytes, sizeof value);
    return value;
}

template <typename T>
T shuffle_xor(unsigned lanes, T value, int gap, int line) {
    unsigned long long bits = 0;
    static_assert(sizeof value <= sizeof bits);
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = exchange(lanes, bits, gap, line);
    return read<T>(&bits);
}

// The arguments of a constructor in braces are evaluated in order.
struct InOrder {
    template <typename... T>
    InOrder(void (*function)(T...), T... values) { function(values...); }
};

template <typename... T>
void call(void (*function)(T...), void** values) {
    InOrder{function, read<T>(*values++)...};
}

}  // namespace emulator

inline float __int_as_float(int bits) { return emulator::read<float>(&bits); }
inline double __longlong_as_double(long long bits) { return emulator::read<double>(&bits); }

#define EMULATE(name)                                                                          \
    extern "C" const char* emulate_##name(const dim3* sizes, void** values, bool descending) { \
        const auto entry = [](void** given) { emulator::call(name, given); };                  \
        return emulator::run_grid(entry, &emulator::anchor, sizes, values, descending);        \
    }
