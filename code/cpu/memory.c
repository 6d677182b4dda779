// The CPU's "device memory": anonymous mappings, on huge pages where the system grants them.
#include "cpu/state.h"

#include "base/memory.h"
#include "base/size.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

// The number after `label` at the start of a line of a system file; SIZE_MAX if there is none.
static size_t system_number(const char *path, const char *label) {
    size_t number = SIZE_MAX;
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return number;
    }
    char line[128];
    while (number == SIZE_MAX && fgets(line, sizeof line, file) != NULL) {
        if (strncmp(line, label, strlen(label)) == 0) {
            char *end;
            const size_t value = strtoull(line + strlen(label), &end, 10);
            number = end > line + strlen(label) ? value : SIZE_MAX;
        }
    }
    fclose(file);
    return number;
}

// What is left under `ulimit -v`.
static size_t address_space_left(void) {
    const size_t mapped = size_mul(system_number("/proc/self/status", "VmSize:"), 1024);
    struct rlimit cap;
    const bool capped =
        getrlimit(RLIMIT_AS, &cap) == 0 && cap.rlim_cur != RLIM_INFINITY && mapped <= cap.rlim_cur;
    return capped ? cap.rlim_cur - mapped : SIZE_MAX;
}

size_t cpu_free_bytes(const Backend *backend) {
    (void)backend;
    const size_t available = size_mul(system_number("/proc/meminfo", "MemAvailable:"), 1024);
    const size_t container_limit = system_number("/sys/fs/cgroup/memory.max", "");
    const size_t memory = available < container_limit ? available : container_limit;
    const size_t addresses = address_space_left();
    return memory < addresses ? memory : addresses;
}

Status cpu_allocate(Backend *backend, size_t bytes, void **memory) {
    (void)backend;
    void *mapping =
        mmap(NULL, size_max(bytes, 1), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) {
        return FAILED("out of memory: could not allocate %s", readable_bytes(bytes).text);
    }
    madvise(mapping, bytes, MADV_HUGEPAGE);
    *memory = mapping;
    return STATUS_OK;
}

void cpu_release(Backend *backend, void *memory, size_t bytes) {
    (void)backend;
    if (memory != NULL) {
        // Sanitizer marks would outlive the mapping.
        arena_reset(&(Arena){.base = memory, .used = bytes});
        munmap(memory, size_max(bytes, 1));
    }
}

void cpu_upload(Backend *backend, void *memory, const void *host, size_t bytes) {
    (void)backend;
    if (bytes > 0) {
        memcpy(memory, host, bytes);
    }
}

Status cpu_download(Backend *backend, void *host, const void *memory, size_t bytes) {
    cpu_upload(backend, host, memory, bytes);
    return STATUS_OK;
}

void cpu_zero(Backend *backend, void *memory, size_t bytes) {
    (void)backend;
    memset(memory, 0, bytes);
}
