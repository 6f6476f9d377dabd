/* What every generated source begins with. It includes no system header: parsing math.h alone
 * takes longer than compiling most kernels. */

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define TA_INLINE static inline __attribute__((always_inline, unused))

#define TA_LIBM1(name) double name(double); float name##f(float);
#define TA_LIBM2(name) double name(double, double); float name##f(float, float);
TA_LIBM1(sqrt) TA_LIBM1(fabs) TA_LIBM1(floor) TA_LIBM1(ceil) TA_LIBM1(trunc) TA_LIBM1(rint)
TA_LIBM1(expm1) TA_LIBM1(log1p) TA_LIBM1(log2) TA_LIBM1(log10)
TA_LIBM1(sin) TA_LIBM1(cos) TA_LIBM1(tan) TA_LIBM1(asin) TA_LIBM1(acos) TA_LIBM1(atan)
TA_LIBM1(sinh) TA_LIBM1(cosh) TA_LIBM1(asinh) TA_LIBM1(acosh) TA_LIBM1(atanh)
TA_LIBM1(cbrt) TA_LIBM1(exp2) TA_LIBM1(erf) TA_LIBM1(erfc) TA_LIBM1(tgamma)
TA_LIBM2(pow) TA_LIBM2(hypot) TA_LIBM2(atan2) TA_LIBM2(fmod) TA_LIBM2(copysign)
TA_LIBM2(nextafter)
double lgamma_r(double, int *); /* lgamma itself writes the sign to a global */

/* Python's integer division. A zero divisor gives 0, as in NumPy, and -1 must not reach the
 * processor, which traps on the lowest integer divided by it. */
TA_INLINE i64 ta_floor_dividei(i64 x, i64 y) {
    if (y == 0 || y == -1) return x * y;
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

TA_INLINE i64 ta_remainderi(i64 x, i64 y) {
    return y == 0 ? 0 : x - ta_floor_dividei(x, y) * y;
}

/* A kernel takes its row of the table that run.h describes, and the NumPy array objects. It returns
 * the next row, or 0 if a guard in it fails. */
typedef const i64 *ta_kernel(const i64 *row, char *const *arrays);

/* Reading the data pointer from the array object spares a Python call for each array. */
TA_INLINE void *ta_operand(const i64 *row, char *const *arrays, int number) {
    return *(char **)(arrays[row[1 + 2 * number]] + TA_DATA_FIELD) + row[2 + 2 * number];
}
