/* Follows pool.c. Three callers post jobs of every size while the bound changes, with pauses in
 * which the workers fall asleep. It prints how many parts ran wrongly, and whether workers ran any.
 * Built with -fsanitize=thread, it also shows races. */

#include <fenv.h>
#include <stdio.h>
#include <unistd.h>

typedef struct { pthread_t caller; int rounding, runs[40]; } Job;

static int most = 1, wrong, helped;

static void count(void *context, i64 part) { ((int *)context)[part]++; }

static void check(void *context, i64 part) {
    Job *job = context;
    volatile float one = 1, tiny = 1e-20f;
    int inner[3] = {0};
    ta_pool_run(count, inner, 3);
    if (part == 7) sched_yield();
    if (!pthread_equal(job->caller, pthread_self())) STORE(helped, 1);
    if (inner[0] * inner[1] * inner[2] != 1 || (one + tiny > 1) != (job->rounding == FE_UPWARD))
        ADD(wrong, 1);
    job->runs[part]++;
}

static void *call(void *number) {
    for (int turn = 0; turn < 1000; turn++) {
        Job job = {pthread_self(), turn % 3 ? FE_TONEAREST : FE_UPWARD};
        fesetround(job.rounding);
        if (!number && turn % 100 == 0) STORE(most, 1 + turn / 100 % 5);
        if (turn % 50 == 0) usleep(1000);
        ta_pool_run(check, &job, turn % 41);
        for (int part = 0; part < 40; part++)
            if (job.runs[part] != (part < turn % 41)) ADD(wrong, 1);
    }
    return 0;
}

int main(void) {
    pthread_t callers[3];
    ta_most_threads = &most;
    affinity_due = 1LL << 62; /* so that there can be more workers than cores */
    for (i64 number = 0; number < 3; number++)
        pthread_create(&callers[number], 0, call, (void *)number);
    for (int number = 0; number < 3; number++) pthread_join(callers[number], 0);
    printf("%d %d\n", wrong, helped);
}
