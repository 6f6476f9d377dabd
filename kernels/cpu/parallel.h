/* How work is shared between threads.
 *
 * ta_parallel(task, context, parts) calls task(context, part) for each part from 0 to parts - 1,
 * in any order and on any thread, and returns when all are done. It runs them in turn until the
 * loader points it at pool.c, which only a plan with large steps builds. */

typedef void ta_task(void *context, i64 part);

static void ta_in_turn(ta_task *task, void *context, i64 parts) {
    for (i64 part = 0; part < parts; part++) task(context, part);
}

void (*ta_parallel)(ta_task *task, void *context, i64 parts) = ta_in_turn;
