// Runs unmodified CUDA kernel source on the host.
//
// Blocks run one at a time, and each thread is a fiber. A warp runs as far ahead of the others as
// the barriers allow, which is the schedule most likely to expose a missing one. Shared memory is
// filled with NaN before each block.
//
// Not modelled: races between single instructions, flush-to-zero, the GPU's rounding, and speed.

#include <link.h>
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)
// The library's thread-local block then holds shared memory and nothing else, templates included.
#define __shared__ static thread_local
#define __syncthreads() emulator::wait(emulator::AT_BARRIER, __LINE__)
#define __shfl_xor_sync(lanes, value, gap) emulator::shuffle_xor(lanes, value, gap, __LINE__)

struct dim3 {
    unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

// What CUDA has built in, and math.h lacks.
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

namespace emulator {
namespace {

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
    jmp_buf resume;
    dim3 index;
    State state;
    int line, gap;
    unsigned lanes;
    unsigned long long offered, received;
};

constexpr int LANES = 32, MAX_THREADS = 1024, STACK_BYTES = 64 << 10;

Fiber fibers[MAX_THREADS], *running;
int fibers_made;
jmp_buf scheduler;
void (*volatile kernel)(void**);
void** arguments;
__shared__ char anchor;

// ucontext makes the stacks. Switching is left to _setjmp, which spares it a system call.
__attribute__((noinline)) void wait(State state, int line) {
    running->state = state;
    running->line = line;
    if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
    asm volatile("" ::: "memory");  // other threads have run, which the compiler cannot see
}

__attribute__((noinline)) void resume(Fiber& fiber) {
    running = &fiber;
    threadIdx = fiber.index;
    if (!_setjmp(scheduler)) _longjmp(fiber.resume, 1);
}

void fiber_main() {
    for (;;) {
        wait(DONE, 0);
        kernel(arguments);
    }
}

__attribute__((noinline)) void start(int thread) {
    static char* stacks[MAX_THREADS];
    static ucontext_t context;
    if (!stacks[thread]) stacks[thread] = (char*)malloc(STACK_BYTES);
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_link = nullptr;
    makecontext(&context, fiber_main, 0);
    running = &fibers[thread];
    if (!_setjmp(scheduler)) setcontext(&context);
}

template <typename T>
T shuffle_xor(unsigned lanes, T value, int gap, int line) {
    static_assert(sizeof value <= sizeof running->offered);
    memcpy(&running->offered, &value, sizeof value);
    running->lanes = lanes;
    running->gap = gap;
    wait(AT_SHUFFLE, line);
    memcpy(&value, &running->received, sizeof value);
    return value;
}

// These give the fault, or null.

const char* run_warp(Fiber* warp, int count, bool descending) {
    for (;;) {
        const Fiber* shuffling = nullptr;
        for (int turn = 0; turn < count; ++turn) {
            Fiber& fiber = warp[descending ? count - 1 - turn : turn];
            if (fiber.state == READY) resume(fiber);
            if (fiber.state == AT_SHUFFLE) shuffling = &fiber;
        }
        if (!shuffling) return nullptr;
        for (int lane = 0; lane < LANES; ++lane) {
            if (lane >= count || warp[lane].state != AT_SHUFFLE ||
                warp[lane].line != shuffling->line || warp[lane].lanes != ~0u) {
                return "a shuffle was not joined by the whole warp";
            }
            warp[lane].received = warp[(lane ^ warp[lane].gap) % LANES].offered;
        }
        for (int lane = 0; lane < LANES; ++lane) warp[lane].state = READY;
    }
}

const char* run_block(int threads, bool descending) {
    const int warps = (threads + LANES - 1) / LANES;
    do {
        for (int thread = 0; thread < threads; ++thread) fibers[thread].state = READY;
        for (int turn = 0; turn < warps; ++turn) {
            const int first = LANES * (descending ? warps - 1 - turn : turn);
            const int count = threads - first < LANES ? threads - first : LANES;
            if (const char* fault = run_warp(fibers + first, count, descending)) return fault;
        }
        for (int thread = 1; thread < threads; ++thread) {
            if (fibers[thread].line != fibers[0].line) {
                return "a barrier was not joined by the whole block";
            }
        }
    } while (fibers[0].state != DONE);
    return nullptr;
}

struct Span {
    char* start;
    size_t size;
};

int find_shared_memory(dl_phdr_info* library, size_t, void* found) {
    for (int i = 0; i < library->dlpi_phnum; ++i) {
        const Span span = {(char*)library->dlpi_tls_data, library->dlpi_phdr[i].p_memsz};
        if (library->dlpi_phdr[i].p_type == PT_TLS && span.start && span.start <= &anchor &&
            &anchor < span.start + span.size) {
            *(Span*)found = span;
            return 1;
        }
    }
    return 0;
}

dim3 unflatten(unsigned long long flat, dim3 sizes) {
    return {unsigned(flat % sizes.x), unsigned(flat / sizes.x % sizes.y),
            unsigned(flat / sizes.x / sizes.y)};
}

const char* run_grid(void (*entry)(void**), const dim3* sizes, void** values, bool descending) {
    kernel = entry;
    arguments = values;
    gridDim = sizes[0];
    blockDim = sizes[1];
    const int threads = blockDim.x * blockDim.y * blockDim.z;
    for (; fibers_made < threads; ++fibers_made) start(fibers_made);
    for (int thread = 0; thread < threads; ++thread) {
        fibers[thread].index = unflatten(thread, blockDim);
    }

    Span shared = {};
    *(volatile char*)&anchor = 0;  // the block is allocated on first use
    if (!dl_iterate_phdr(find_shared_memory, &shared)) return "shared memory was not found";

    const unsigned long long blocks = 1ull * gridDim.x * gridDim.y * gridDim.z;
    for (unsigned long long turn = 0; turn < blocks; ++turn) {
        blockIdx = unflatten(descending ? blocks - 1 - turn : turn, gridDim);
        memset(shared.start, 0xFF, shared.size);
        if (const char* fault = run_block(threads, descending)) {
            fibers_made = 0;  // some are stuck inside the kernel
            return fault;
        }
    }
    return nullptr;
}

// Like the driver, take as many bytes of each argument as the parameter has, whatever they mean.
template <typename T>
T read(const void* bytes) {
    T value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

template <typename... T, size_t... I>
void call(void (*function)(T...), void** values, std::index_sequence<I...>) {
    function(read<T>(values[I])...);
}

template <typename... T>
void call(void (*function)(T...), void** values) {
    call(function, values, std::index_sequence_for<T...>());
}

}  // namespace
}  // namespace emulator

#define EMULATE(name)                                                                         \
    extern "C" const char* emulate_##name(const dim3* sizes, void** values, bool descending) { \
        const auto entry = [](void** given) { emulator::call(name, given); };                 \
        return emulator::run_grid(entry, sizes, values, descending);                          \
    }
