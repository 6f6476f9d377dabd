/* Scalar functions of one floating type. It is pasted once with TA_BITS 32 and once with 64,
 * each time before common/scalars.h.
 *
 * exp, log and tanh have no branch and call nothing, so loops over them vectorise. They stay
 * within 4 ulp, and keep NaN, infinities and subnormals. */

#if TA_BITS == 32
#define real float
#define word u32
#define NAMED(name) name##f
#define FRACTION_BITS 23
#define EXPONENT_BIAS 127
#define LN2_HIGH 0x1.62ep-1f /* so few bits that a product with any exponent is exact */
#define LN2_LOW 0x1.0bfbe8p-15f
#define EXP_LIMIT 105 /* beyond it, exp is 0 or infinite */
#else
#define real double
#define word u64
#define NAMED(name) name
#define FRACTION_BITS 52
#define EXPONENT_BIAS 1023
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33
#define EXP_LIMIT 746
#endif

/* Generated code is built without contraction, so that its arithmetic is NumPy's bit for bit.
 * These polynomials ask for the fused form where the processor has it. */
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMA)
#define MUL_ADD(x, y, z) NAMED(__builtin_fma)(x, y, z)
#else
#define MUL_ADD(x, y, z) ((x) * (y) + (real)(z))
#endif

/* Adding this rounds a small number to an integer, and leaves that integer in the low bits. */
#define ROUNDER ((real)((word)3 << (FRACTION_BITS - 1)))

TA_INLINE word NAMED(ta_bits)(real x) { return (union { real r; word w; }){.r = x}.w; }
TA_INLINE real NAMED(ta_real)(word x) { return (union { real r; word w; }){.w = x}.r; }

/* 2 to the power n, given n + ROUNDER. */
TA_INLINE real NAMED(ta_two_to)(real rounded) {
    return NAMED(ta_real)((NAMED(ta_bits)(rounded) + EXPONENT_BIAS) << FRACTION_BITS);
}

/* exp(x - n ln 2) - 1 by Taylor's series, for the integer n nearest to x / ln 2. */
TA_INLINE real NAMED(ta_reduced_expm1)(real x, real n) {
    real r = MUL_ADD(n, -LN2_LOW, MUL_ADD(n, -LN2_HIGH, x));
#if TA_BITS == 32
    real p = 1.0 / 5040;
#else
    real p = 1.0 / 6227020800;
    p = MUL_ADD(p, r, 1.0 / 479001600);
    p = MUL_ADD(p, r, 1.0 / 39916800);
    p = MUL_ADD(p, r, 1.0 / 3628800);
    p = MUL_ADD(p, r, 1.0 / 362880);
    p = MUL_ADD(p, r, 1.0 / 40320);
    p = MUL_ADD(p, r, 1.0 / 5040);
#endif
    p = MUL_ADD(p, r, 1.0 / 720);
    p = MUL_ADD(p, r, 1.0 / 120);
    p = MUL_ADD(p, r, 1.0 / 24);
    p = MUL_ADD(p, r, 1.0 / 6);
    p = MUL_ADD(p, r, 0.5);
    return MUL_ADD(p * r, r, r);
}

TA_INLINE real NAMED(ta_exp)(real x) {
    x = NAMED(fabs)(x) > EXP_LIMIT ? NAMED(copysign)(EXP_LIMIT, x) : x;
    real n = MUL_ADD(x, (real)1.4426950408889634, ROUNDER) - ROUNDER;
    /* 2 to the n may not be a normal number, so it is applied in two halves. */
    real half = MUL_ADD(n, (real)0.5, ROUNDER);
    real rest = n - (half - ROUNDER) + ROUNDER;
    return (NAMED(ta_reduced_expm1)(x, n) + 1) * NAMED(ta_two_to)(half) * NAMED(ta_two_to)(rest);
}

/* With t = exp(2|x|) - 1, tanh |x| is t / (t + 2), in which nothing cancels. */
TA_INLINE real NAMED(ta_tanh)(real x) {
    real twice = 2 * NAMED(fabs)(x);
    twice = twice > 40 ? 40 : twice;
    real rounded = MUL_ADD(twice, (real)1.4426950408889634, ROUNDER);
    real power = NAMED(ta_two_to)(rounded);
    real t = MUL_ADD(power, NAMED(ta_reduced_expm1)(twice, rounded - ROUNDER), power - 1);
    return NAMED(copysign)(t / (t + 2), x);
}

/* x is 2^n (1 + f) with 1 + f within a factor sqrt 2 of 1, and log(1 + f) is 2 atanh s for
 * s = f / (2 + f). Since 2s is f - s f, the exact f carries most of the sum. */
TA_INLINE real NAMED(ta_log)(real x) {
    const real lift = (real)((word)1 << FRACTION_BITS);
    const word one = NAMED(ta_bits)(1), low = NAMED(ta_bits)(0.7071067811865476);
    int is_subnormal = x < NAMED(ta_real)((word)1 << FRACTION_BITS);
    word bits = NAMED(ta_bits)(is_subnormal ? x * lift : x) + (one - low);
    real n = NAMED(ta_real)((bits >> FRACTION_BITS) | NAMED(ta_bits)(lift)) - lift;
    n -= is_subnormal ? (real)(EXPONENT_BIAS + FRACTION_BITS) : (real)EXPONENT_BIAS;
    real f = NAMED(ta_real)((bits & (((word)1 << FRACTION_BITS) - 1)) + low) - 1;
    real s = f / (2 + f), z = s * s;
#if TA_BITS == 32
    real p = 2.0 / 9;
#else
    real p = 2.0 / 21;
    p = MUL_ADD(p, z, 2.0 / 19);
    p = MUL_ADD(p, z, 2.0 / 17);
    p = MUL_ADD(p, z, 2.0 / 15);
    p = MUL_ADD(p, z, 2.0 / 13);
    p = MUL_ADD(p, z, 2.0 / 11);
    p = MUL_ADD(p, z, 2.0 / 9);
#endif
    p = MUL_ADD(p, z, 2.0 / 7);
    p = MUL_ADD(p, z, 2.0 / 5);
    p = MUL_ADD(p, z, 2.0 / 3);
    real result = MUL_ADD(n, LN2_HIGH, f + MUL_ADD(s, MUL_ADD(p, z, -f), n * LN2_LOW));
    real infinity = NAMED(__builtin_inf)();
    real special = x == 0 ? -infinity : x < 0 ? NAMED(__builtin_nan)("") : x;
    return (x > 0) & (x < infinity) ? result : special;
}

/* The loader fills in the address of BLAS's product, if a plan uses it. */
void (*NAMED(ta_gemm))(char *, char *, int *, int *, int *, real *, const real *, int *,
                       const real *, int *, real *, real *, int *);

/* c = a b, all row-major. BLAS is column-major, so it is asked for c' = b' a'. */
TA_INLINE void NAMED(ta_blas)(int m, int n, int k, const real *a, char a_form, int a_lead,
                              const real *b, char b_form, int b_lead, real *c) {
    real one = 1, zero = 0;
    NAMED(ta_gemm)(&b_form, &a_form, &n, &m, &k, &one, b, &b_lead, a, &a_lead, &zero, c, &n);
}

#undef word
#undef FRACTION_BITS
#undef EXPONENT_BIAS
#undef LN2_HIGH
#undef LN2_LOW
#undef EXP_LIMIT
#undef MUL_ADD
#undef ROUNDER
#undef TA_BITS
