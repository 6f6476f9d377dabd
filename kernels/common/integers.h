/* The integer types and functions of generated code, in both C and CUDA. */

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

/* Python's integer division. A zero divisor gives 0, as in NumPy, and -1 must not reach the
 * processor, which traps on the lowest integer divided by it. */
TA_INLINE i64 ta_floor_dividei(i64 x, i64 y) {
    if (y == 0 || y == -1) return x * y;
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

TA_INLINE i64 ta_remainderi(i64 x, i64 y) {
    return y == 0 ? 0 : x - ta_floor_dividei(x, y) * y;
}
