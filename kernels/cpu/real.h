/* Scalar functions of one floating type. It is pasted once with TA_BITS 32 and once with 64,
 * each time before common/scalars.h.
 *
 * exp, log, tanh and erf have no branch and call nothing, so loops over them vectorise. They stay
 * within 4 ulp, and keep NaN, infinities and subnormals. */

#if TA_BITS == 32
#define real float
#define word u32
#define rank i32
#define NAMED(name) name##f
#define FRACTION_BITS 23
#define EXPONENT_BIAS 127
#define LN2_HIGH 0x1.62ep-1f /* so few bits that a product with any exponent is exact */
#define LN2_LOW 0x1.0bfbe8p-15f
#define EXP_LIMIT 104 /* beyond it, exp is 0 or infinite */
#define ERF_LIMIT 4   /* beyond it, erf is 1 */
#else
#define real double
#define word u64
#define rank i64
#define NAMED(name) name
#define FRACTION_BITS 52
#define EXPONENT_BIAS 1023
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33
#define EXP_LIMIT 746
#define ERF_LIMIT 6
#endif

/* Generated code is built without contraction, so that its arithmetic is NumPy's bit for bit.
 * These polynomials ask for the fused form where the processor has it. */
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMA)
#define MUL_ADD(x, y, z) NAMED(__builtin_fma)(x, y, z)
#else
#define MUL_ADD(x, y, z) ((x) * (y) + (real)(z))
#endif

/* Polynomials of so many terms, lowest first. Halves are independent, so their work overlaps. */
#define TWO(x, a, b) MUL_ADD(x, (real)(b), (real)(a))
#define FOUR(x, a, b, c, d) MUL_ADD(x * x, TWO(x, c, d), TWO(x, a, b))
#define EIGHT(x, a, b, c, d, ...) \
    MUL_ADD(x * x * (x * x), FOUR(x, __VA_ARGS__), FOUR(x, a, b, c, d))

/* Adding this rounds a small number to an integer, and leaves that integer in the low bits. */
#define ROUNDER ((real)((word)3 << (FRACTION_BITS - 1)))

TA_INLINE word NAMED(ta_bits)(real x) { return (union { real r; word w; }){.r = x}.w; }
TA_INLINE real NAMED(ta_real)(word x) { return (union { real r; word w; }){.w = x}.r; }

/* Integers in the order of the numbers, with NaN after them all or before. */
TA_INLINE rank NAMED(ta_rank)(real x, int is_nan_last) {
    const rank bits = NAMED(ta_bits)(x), highest = (word)-1 >> 1;
    const rank ordered = bits < 0 ? bits ^ highest : bits;
    return x == x ? ordered : is_nan_last ? highest : ~highest;
}

TA_INLINE real NAMED(ta_of_rank)(rank x) { return NAMED(ta_real)(x < 0 ? x ^ (word)-1 >> 1 : x); }

/* exp(x - n ln 2) - 1, for the integer n nearest to x / ln 2. The polynomials here and in erf are
 * minimax fits. */
TA_INLINE real NAMED(ta_reduced_expm1)(real x, real n) {
    real r = MUL_ADD(n, -LN2_LOW, MUL_ADD(n, -LN2_HIGH, x));
#if TA_BITS == 32
    real p = TWO(r, 0.00836654144, 0.0013882457);
    p = MUL_ADD(MUL_ADD(p, r, 0.0416672013), r * r, TWO(r, 0.499999981, 0.166665435));
#else
    real p = EIGHT(r, 0.04166666666657589, 0.008333333333385906, 0.0013888888931797168,
                   0.0001984126972721282, 2.480150502756677e-05, 2.7557399974933775e-06,
                   2.762612785709326e-07, 2.5056237646576008e-08);
    p = MUL_ADD(p, r * r, TWO(r, 0.5000000000000006, 0.16666666666666594));
#endif
    return MUL_ADD(p, r * r, r);
}

/* 2 to the n may not be a normal number, so it is applied in two halves. Where the result is 0, the
 * second half is too: a product that underflows can take a hundred cycles. */
TA_INLINE real NAMED(ta_exp)(real x) {
    const real rounder = ROUNDER + 2 * EXPONENT_BIAS;
    const word kept = x < -EXP_LIMIT ? 0 : (word)-1;
    x = NAMED(ta_real)(NAMED(ta_bits)(x > EXP_LIMIT ? EXP_LIMIT : x) & kept);
    real rounded = MUL_ADD(x, (real)1.4426950408889634, rounder);
    word both = NAMED(ta_bits)(rounded), half = both >> 1;
    real first = NAMED(ta_real)(half << FRACTION_BITS);
    real second = NAMED(ta_real)((both - half) << FRACTION_BITS & kept);
    return MUL_ADD(NAMED(ta_reduced_expm1)(x, rounded - rounder), first, first) * second;
}

/* exp(x) - less, for an x whose exponential is a normal number. */
TA_INLINE real NAMED(ta_moderate_exp)(real x, real less) {
    const real rounder = ROUNDER + EXPONENT_BIAS;
    real rounded = MUL_ADD(x, (real)1.4426950408889634, rounder);
    real power = NAMED(ta_real)(NAMED(ta_bits)(rounded) << FRACTION_BITS);
    return MUL_ADD(power, NAMED(ta_reduced_expm1)(x, rounded - rounder), power - less);
}

/* With t = exp(2|x|) - 1, tanh |x| is t / (t + 2), in which nothing cancels. */
TA_INLINE real NAMED(ta_tanh)(real x) {
    real twice = 2 * NAMED(fabs)(x);
    real t = NAMED(ta_moderate_exp)(twice > 40 ? 40 : twice, 1);
    return NAMED(copysign)(t / (t + 2), x);
}

/* Below 1, erf x is x times a polynomial in x^2. Above, erfc x is exp(-x^2) times one in x - 1. */
TA_INLINE real NAMED(ta_erf)(real x) {
    real size = NAMED(fabs)(x), a = size > ERF_LIMIT ? ERF_LIMIT : size, z = a * a, u = a - 1;
#if TA_BITS == 32
    real near = MUL_ADD(z, FOUR(z, -0.0268544432, 0.00518953261, -0.000802081694, 7.8890382e-05),
                        0.112836001);
    near = MUL_ADD(z, MUL_ADD(z, near, -0.376126271), 0.128379166);
    real far = EIGHT(u, 0.42758354, -0.273207559, 0.154286421, -0.0786348677, 0.0356081627,
                     -0.0131333696, 0.00328263799, -0.000388829529);
#else
    real near = EIGHT(z, 0.005223977607420333, -0.0008548325989561954, 0.00012055295316863963,
                      -1.4924744600305111e-05, 1.6447516972481732e-06, -1.6209170995095322e-07,
                      1.3722956847463505e-08, -7.801155675626935e-10);
    near = MUL_ADD(near, z * z, TWO(z, 0.11283791670945251, -0.026866170643275792));
    near = MUL_ADD(z, MUL_ADD(z, near, -0.3761263890318355), 0.12837916709551256);
    real u4 = u * u * (u * u);
    real far = EIGHT(u, 1.3394612839350136e-05, -3.7068554774747296e-06, 8.858012194358122e-07,
                     -1.7371427068242069e-07, 2.6338611025597528e-08, -2.85531436991195e-09,
                     1.9498258697662068e-10, -6.257275742181697e-12);
    far = MUL_ADD(far, u4 * u4,
                  EIGHT(u, 0.037572295063232536, -0.016661859936116578, 0.006970094616908962,
                        -0.002768891622750683, 0.0010498153918319126, -0.00038106838980390777,
                        0.00013234741850237097, -4.363363406970394e-05));
    far = MUL_ADD(far, u4, FOUR(u, 0.4275835761558069, -0.2732120147838445, 0.15437156136844762,
                                -0.07922696885397192));
#endif
    real rest = NAMED(ta_moderate_exp)(-z, 0) * far;
    rest = size > ERF_LIMIT ? 0 : rest;
    return NAMED(copysign)(size < 1 ? MUL_ADD(a, near, a) : 1 - rest, x);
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
#undef rank
#undef FRACTION_BITS
#undef EXPONENT_BIAS
#undef LN2_HIGH
#undef LN2_LOW
#undef EXP_LIMIT
#undef ERF_LIMIT
#undef MUL_ADD
#undef TWO
#undef FOUR
#undef EIGHT
#undef ROUNDER
#undef TA_BITS
