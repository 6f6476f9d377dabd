/* The scalar functions that generated C and CUDA share. It is pasted once for each floating type,
 * after `real` and `NAMED` have been defined for it, and ta_exp, ta_log, ta_tanh and ta_erf. */

/* The product in which zero times anything is zero. Products that share a factor share its test. */
TA_INLINE real NAMED(ta_scale)(real x, real y) {
    real product = x * y;
    product = y == 0 ? 0 : product; /* one test a choice, or gcc may not vectorise it */
    return x == 0 ? 0 : product;
}

TA_INLINE real NAMED(ta_logaddexp)(real x, real y) {
    if (x == y) return x + (real)0.6931471805599453; /* equal infinities have no difference */
    return (x > y ? x : y) + NAMED(log1p)(NAMED(ta_exp)(-NAMED(fabs)(x - y)));
}

TA_INLINE real NAMED(ta_logaddexp2)(real x, real y) {
    if (x == y) return x + 1;
    real rest = NAMED(log1p)(NAMED(exp2)(-NAMED(fabs)(x - y)));
    return (x > y ? x : y) + (real)1.4426950408889634 * rest;
}

/* As in SciPy, an infinity comes back with its sign. */
TA_INLINE real NAMED(ta_gammaln)(real x) {
    int sign;
    return x - x == 0 ? (real)lgamma_r(x, &sign) : x;
}

/* Near a half the odds are near 1, and their logarithm would keep few digits. */
TA_INLINE real NAMED(ta_logit)(real x) {
    return x > 0.25 && x < 0.75 ? 2 * NAMED(atanh)(2 * x - 1) : NAMED(ta_log)(x / (1 - x));
}

/* Python's remainder, which has the sign of the divisor. */
TA_INLINE real NAMED(ta_remainder)(real x, real y) {
    real rest = NAMED(fmod)(x, y);
    if (rest == 0) return NAMED(copysign)(0, y);
    return (rest < 0) != (y < 0) ? rest + y : rest;
}

/* The quotient that goes with it. floor(x / y) is one too high where x / y rounds up. */
TA_INLINE real NAMED(ta_floor_divide)(real x, real y) {
    if (y == 0) return x / y;
    real rest = NAMED(fmod)(x, y);
    real quotient = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
    if (quotient == 0) return NAMED(copysign)(0, x / y);
    real whole = NAMED(floor)(quotient);
    return quotient - whole > (real)0.5 ? whole + 1 : whole;
}

#undef real
#undef NAMED
