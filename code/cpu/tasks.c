#include "cpu/tasks.h"

#include "base/clock.h"
#include "base/size.h"

enum {
    MOST_ROWS = 32,              // in a task
    LEAST_VALUES = 1024,         // likewise
    LEAST_SHARED_VALUES = 16384, // fewer take less time than passing them to another core
};

typedef struct {
    Cpu *cpu;
    Task *task;
    const void *context;
} Work;

static void run_range(const void *context, int thread, int64_t first, int64_t end) {
    const Work work = *(const Work *)context;
    const Worker worker = worker_of(work.cpu, thread);
    for (int64_t index = first; index < end; index++) {
        work.task(&worker, work.context, index);
    }
}

static void run_work(const Work *work, int64_t count, int64_t at_once) {
    const Loop loop = {run_range, work, count, at_once};
    const bool fine = count >= FINE_TASKS * at_once;
    const double start = fine ? clock_seconds() : 0;
    pool_run(work->cpu->pool, &loop);
    work->cpu->fine_seconds += fine ? clock_seconds() - start : 0;
}

void run_tasks(Cpu *cpu, Task *task, const void *context, int64_t count) {
    run_work(&(Work){cpu, task, context}, count, 1);
}

void run_rows(Cpu *cpu, Task *task, const void *context, int64_t count, int64_t cols) {
    const int64_t tasks = max_i64(FINE_TASKS, enough_tasks(cpu));
    const int64_t at_once =
        count * cols < LEAST_SHARED_VALUES
            ? max_i64(count, 1)
            : max_i64(min_i64(count / tasks, MOST_ROWS), ceil_div(LEAST_VALUES, cols));
    run_work(&(Work){cpu, task, context}, count, at_once);
}

int64_t part_size(const Cpu *cpu, int64_t count, int64_t times, int64_t least, int64_t most) {
    int64_t size = most;
    while (size > least && times * ceil_div(count, size) < enough_tasks(cpu)) {
        size /= 2;
    }
    return size;
}
