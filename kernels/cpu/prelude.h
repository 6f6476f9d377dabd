/* What every generated source begins with. It includes no system header: parsing math.h alone
 * takes longer than compiling most kernels. */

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
