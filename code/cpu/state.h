// The CPU back end's state, and the entries of its table that need no vector code.
#pragma once

#include "cpu/cpu.h"
#include "cpu/pool.h"

enum { ROW_BUFFERS = 4 };

typedef struct {
    Backend backend;
    int threads;
    Pool *pool;
    double fine_seconds; // see BackendOps
    // Scratch, which holds nothing from one operation to the next.
    char *shared;        // for an operation as a whole
    char *workers;       // a part for each thread: its row buffers, then its arena
    size_t worker_bytes; // the size of that part
    int64_t row_floats;  // the length of a row buffer
} Cpu;

// How much scratch the kernels need for a workload.
typedef struct {
    size_t shared, per_worker;
    int64_t row_floats;
} ScratchNeeds;

static inline Cpu *as_cpu(Backend *backend) {
    return (Cpu *)backend;
}

size_t cpu_scratch_bytes(const Cpu *cpu, ScratchNeeds needs);
void cpu_bind_scratch(Cpu *cpu, ScratchNeeds needs, void *memory);

double cpu_fine_seconds(const Backend *backend);
void cpu_close(Backend *backend);
Status cpu_check_precision(const Backend *backend, const Precision *precision);
void cpu_repeat(Backend *backend, Enqueue *enqueue, void *context);

Status cpu_allocate(Backend *backend, size_t bytes, void **memory);
void cpu_release(Backend *backend, void *memory, size_t bytes);
void cpu_upload(Backend *backend, void *memory, const void *host, size_t bytes);
Status cpu_download(Backend *backend, void *host, const void *memory, size_t bytes);
void cpu_zero(Backend *backend, void *memory, size_t bytes);
