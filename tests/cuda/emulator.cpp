// The emulator's scheduler, which is built once and serves every library of kernels.
//
// Blocks run one at a time, and each thread is a fiber. A warp runs as far ahead of the others as
// the barriers allow, which is the schedule most likely to expose a missing one. Shared memory is
// filled with NaN before each block.
//
// Not modelled: races between single instructions, flush-to-zero, the GPU's rounding, and speed.

#include <link.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct dim3 {
    unsigned x, y, z;
};
dim3 threadIdx, blockIdx, blockDim, gridDim;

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
char* anchor;  // a byte in the shared memory of the kernel's library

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
        if (library->dlpi_phdr[i].p_type == PT_TLS && span.start && span.start <= anchor &&
            anchor < span.start + span.size) {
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

}  // namespace

void barrier(int line) { wait(AT_BARRIER, line); }

unsigned long long exchange(unsigned lanes, unsigned long long bits, int gap, int line) {
    running->offered = bits;
    running->lanes = lanes;
    running->gap = gap;
    wait(AT_SHUFFLE, line);
    return running->received;
}

const char* run_grid(void (*entry)(void**), char* in_shared, const dim3* sizes, void** values,
                     bool descending) {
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
    anchor = in_shared;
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

}  // namespace emulator
