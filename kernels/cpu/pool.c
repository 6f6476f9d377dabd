/* The one thread pool, behind ta_parallel of parallel.h.
 *
 * The caller deals the parts out as one contiguous share a thread, so that a batch's rows stay with
 * one core from kernel to kernel. Each thread takes its own share from the front, and then what is
 * left of the others' from the back. The caller waits only for parts that have been taken, so a
 * worker that is asleep or has lost its core delays nothing that it has not begun.
 *
 * A worker reads the job only after it has taken a part, which keeps the job from ending. So it
 * cannot mix up two jobs, however late it comes. */

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef long long i64;
typedef unsigned long long u64;
typedef void ta_task(void *context, i64 part);

enum {
    MOST_THREADS = 256,
    STACK_BYTES = 4 << 20,
    SPIN_NS = 4000,        /* a worker that waits keeps its core for this long, */
    YIELD_NS = 300000,     /* offers it to others until this, and then sleeps */
    AFFINITY_NS = 2000000, /* how often the caller's affinity is read again */
};

#define OWN_LINE __attribute__((aligned(128)))
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define ADD(x, value) __atomic_add_fetch(&(x), value, __ATOMIC_SEQ_CST)

/* The floating-point mode is the rounding direction and the treatment of subnormals. */
#if defined(__SSE__)
#define RELAX() __builtin_ia32_pause()
static u64 get_mode(void) { return __builtin_ia32_stmxcsr() & ~63u; /* without the flags */ }
static void set_mode(u64 mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("yield")
static u64 get_mode(void) { u64 mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
static void set_mode(u64 mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#include <fenv.h>
#define RELAX()
static u64 get_mode(void) { return fegetround(); }
static void set_mode(u64 mode) { fesetround(mode); }
#endif

const int *ta_most_threads; /* the bound that Python keeps; the loader fills it in */

/* A count that threads wait on. */
typedef struct {
    i64 value, sleepers;
    pthread_cond_t changed;
} OWN_LINE Counter;

static Counter posted = {.changed = PTHREAD_COND_INITIALIZER};   /* jobs, ever */
static Counter finished = {.changed = PTHREAD_COND_INITIALIZER}; /* parts, ever */
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static struct { u64 range; } OWN_LINE shares[MOST_THREADS]; /* first part << 32 | end */
static struct { ta_task *task; void *context; u64 mode; int threads; } OWN_LINE job;

/* Whoever holds `owner` may post a job, and use the variables below it. */
static pthread_mutex_t owner OWN_LINE = PTHREAD_MUTEX_INITIALIZER;
static pthread_t workers[MOST_THREADS];
static int wanted = 1, cores = MOST_THREADS;
static i64 affinity_due;

static i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void advance(Counter *counter, i64 by) {
    ADD(counter->value, by);
    if (LOAD(counter->sleepers)) {
        pthread_mutex_lock(&sleep_lock); /* a sleeper holds it from its last look until it waits */
        pthread_mutex_unlock(&sleep_lock);
        pthread_cond_broadcast(&counter->changed);
    }
}

/* Wait until the counter reaches `goal`, and return its value. A caller may not yield, since it
 * would lose its core to a busy process for a whole time slice. */
static i64 await(Counter *counter, i64 goal, int may_yield) {
    i64 value, start = 0;
    for (int turn = 1; (value = LOAD(counter->value)) < goal; turn++) {
        RELAX();
        if (turn % 16) continue;
        i64 time = now();
        if (!start) start = time;
        if (time - start > YIELD_NS) {
            pthread_mutex_lock(&sleep_lock);
            ADD(counter->sleepers, 1);
            while (LOAD(counter->value) < goal) pthread_cond_wait(&counter->changed, &sleep_lock);
            ADD(counter->sleepers, -1);
            pthread_mutex_unlock(&sleep_lock);
        } else if (may_yield && time - start > SPIN_NS)
            sched_yield();
    }
    return value;
}

/* Return the first or the last part of a share, or -1 if it is empty. */
static i64 take(u64 *share, int is_own) {
    u64 range = LOAD(*share), rest;
    do {
        if (range >> 32 == (unsigned)range) return -1;
        rest = is_own ? range + (1ULL << 32) : range - 1;
    } while (!__atomic_compare_exchange_n(share, &range, rest, 1, __ATOMIC_SEQ_CST,
                                          __ATOMIC_SEQ_CST));
    return is_own ? range >> 32 : (unsigned)rest;
}

static void help(int self, int threads) {
    i64 done = 0;
    for (int other = 0; other < threads; other++)
        for (i64 part; (part = take(&shares[(self + other) % threads].range, !other)) >= 0;) {
            if (!done++ && get_mode() != job.mode) set_mode(job.mode);
            job.task(job.context, part);
        }
    if (done) advance(&finished, done);
}

static void *serve(void *number) {
    for (i64 seen = LOAD(posted.value);; seen = await(&posted, seen + 1, 1)) {
        int threads = LOAD(job.threads);
        if (!threads) return 0;
        help((int)(i64)number, threads);
    }
}

static void stop_workers(void) {
    int threads = job.threads;
    STORE(job.threads, 0);
    advance(&posted, 1);
    for (int number = 1; number < threads; number++) pthread_join(workers[number], 0);
    wanted = 1;
}

/* Workers inherit the caller's affinity, and leave signals to Python's threads. If the system
 * refuses some, the pool makes do with the rest. */
static void start_workers(int threads) {
    pthread_attr_t attributes;
    sigset_t blocked, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV), sigdelset(&blocked, SIGBUS), sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    STORE(job.threads, wanted = threads);
    i64 count = 1;
    while (count < threads && !pthread_create(&workers[count], &attributes, serve, (void *)count))
        count++;
    STORE(job.threads, count);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&attributes);
}

static void follow_affinity(void) {
#ifdef __linux__
    static cpu_set_t known;
    cpu_set_t current;
    i64 time = now();
    if (time < affinity_due) return;
    affinity_due = time + AFFINITY_NS;
    if (sched_getaffinity(0, sizeof current, &current) || CPU_EQUAL(&current, &known)) return;
    known = current;
    cores = CPU_COUNT(&current) < MOST_THREADS ? CPU_COUNT(&current) : MOST_THREADS;
    for (int number = 1; number < job.threads; number++)
        pthread_setaffinity_np(workers[number], sizeof current, &current);
#endif
}

/* A process forks with no workers, so neither side inherits a lock or a job. Each side starts its
 * own when it next needs them. */
static void before_fork(void) {
    pthread_mutex_lock(&owner);
    stop_workers();
    affinity_due = 0;
}

static void after_fork(void) { pthread_mutex_unlock(&owner); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}

/* Run a job if there are workers for it, and return whether it ran. */
static int run_shared(ta_task *task, void *context, i64 parts) {
    follow_affinity();
    int most = LOAD(*ta_most_threads), threads = most < cores ? most : cores;
    if (threads != wanted) stop_workers(), start_workers(threads);
    if ((threads = job.threads) <= 1) return 0;
    i64 goal = LOAD(finished.value) + parts;
    job.task = task, job.context = context, job.mode = get_mode();
    for (u64 number = 0, first = 0, end; number < (u64)threads; number++, first = end) {
        end = (parts * (number + 1) + threads - 1) / threads;
        STORE(shares[number].range, first << 32 | end);
    }
    advance(&posted, 1);
    help(0, threads);
    await(&finished, goal, 0);
    return 1;
}

void ta_pool_run(ta_task *task, void *context, i64 parts) {
    if (parts > 1 && parts < 1LL << 32 && !pthread_mutex_trylock(&owner)) {
        int has_run = run_shared(task, context, parts);
        pthread_mutex_unlock(&owner);
        if (has_run) return;
    }
    for (i64 part = 0; part < parts; part++) task(context, part);
}
