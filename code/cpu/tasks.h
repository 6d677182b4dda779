// How an operation is cut into tasks for the back end's threads.
#pragma once

#include "cpu/state.h"

// The thread that runs a task, and its part of the scratch.
typedef struct {
    int thread;
    float *rows;
    int64_t row_floats;
} Worker;

static inline Worker worker_of(const Cpu *cpu, int thread) {
    const size_t offset = (size_t)thread * cpu->worker_bytes; // 0 until scratch is bound
    return (Worker){thread, (float *)(offset > 0 ? cpu->workers + offset : cpu->workers),
                    cpu->row_floats};
}

// One of its ROW_BUFFERS buffers, each wide enough for any row.
static inline float *row_buffer(const Worker *worker, int index) {
    return worker->rows + index * worker->row_floats;
}

// The rest of its scratch. Reset it when done.
static inline Arena worker_arena(const Worker *worker) {
    return (Arena){.base = (char *)row_buffer(worker, ROW_BUFFERS)};
}

// No result may depend on which thread runs a task, nor on the order of the tasks.
typedef void Task(const Worker *worker, const void *context, int64_t index);

void run_tasks(Cpu *cpu, Task *task, const void *context, int64_t count);

// For `count` rows of `cols` values each, which are dealt a few at a time.
void run_rows(Cpu *cpu, Task *task, const void *context, int64_t count, int64_t cols);

// To keep every thread busy to the end.
static inline int64_t enough_tasks(const Cpu *cpu) {
    return (int64_t)4 * cpu->threads;
}

// For work that is cheaper in large parts: the size of a part of `count` things, halved from `most`
// towards `least` until `times` as many parts are enough.
int64_t part_size(const Cpu *cpu, int64_t count, int64_t times, int64_t least, int64_t most);
