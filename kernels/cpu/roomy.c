/* Walks a plan on a thread of its own, for a caller whose stack is too small for the scratch that
 * hand-written units keep there. */

#include <pthread.h>

enum { STACK_BYTES = 4 << 20 };

typedef int ta_walk(const void *row, const void *arrays);
typedef struct { ta_walk *walk; const void *row, *arrays; int result; } Errand;

static void *serve(void *context) {
    Errand *errand = context;
    errand->result = errand->walk(errand->row, errand->arrays);
    return 0;
}

/* Return what `walk` does, or -1 if the system refuses a thread. */
int ta_run_roomy(ta_walk *walk, const void *row, const void *arrays) {
    Errand errand = {walk, row, arrays, -1};
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    if (!pthread_create(&thread, &attributes, serve, &errand)) pthread_join(thread, 0);
    pthread_attr_destroy(&attributes);
    return errand.result;
}
