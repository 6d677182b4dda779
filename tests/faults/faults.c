// Linked with the program, this makes octet-faulty, which meets one chosen fault.
//
//   OCTET_FAULT="KIND N"     at the Nth call of a kind, counted from 1; "KIND N+" for all later too
//
//   write, sync, rename, allocation   that call fails
//   kill, interrupt                   SIGKILL or SIGINT comes before that write, sync or rename
//   disk                              the disk says that it has N bytes free
//   room, quota                       run/ may hold N bytes; under a quota the disk does not say so
//   nolock, nfs                       flock fails with ENOLCK, or keeps nobody out
//
// With OCTET_NO_EXCHANGE set, two names cannot be traded in one rename, as on NFS.
//
// It reports each sync and rename, the fault, and at its exit the number of calls of the kind.

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

static char kind[16]; // empty until main is about to start
static long chosen;
static char lasting;
static atomic_long calls;

static void report(const char *what, const char *first, const char *second) {
    char line[2 * PATH_MAX + 32];
    snprintf(line, sizeof line, "faulty: %s %s %s\n", what, first, second);
    fputs(line, stderr);
}

__attribute__((destructor)) static void finish(void) {
    fprintf(stderr, "faulty: calls %ld\n", atomic_load(&calls));
    kind[0] = '\0';
}

static bool strikes(const char *its_kind, int error) {
    if (strcmp(kind, its_kind) != 0) {
        return false;
    }
    const long call = ++calls;
    if (call != chosen && !(lasting == '+' && call > chosen)) {
        return false;
    }
    report("struck", its_kind, "");
    errno = error;
    return true;
}

static bool strikes_file(const char *its_kind, int error) {
    if (strikes("kill", 0)) {
        raise(SIGKILL);
    }
    if (strikes("interrupt", 0)) {
        // Signals that follow each other closely count as one.
        nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
        raise(SIGINT);
    }
    return strikes(its_kind, error);
}

static long used_bytes;

static int add_size(const char *path, const struct stat *info, int type) {
    (void)path;
    used_bytes += type == FTW_F ? info->st_size : 0;
    return 0;
}

static long room_left(void) {
    used_bytes = 0;
    ftw("run", add_size, 4);
    return used_bytes < chosen ? chosen - used_bytes : 0;
}

static bool overflows(size_t size) {
    const bool is_quota = strcmp(kind, "quota") == 0;
    if (!(is_quota || strcmp(kind, "room") == 0) || (long)size <= room_left()) {
        return false;
    }
    errno = is_quota ? EDQUOT : ENOSPC;
    return true;
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-*): the linker and glibc chose these names

// Declares a function that the linker's --wrap puts in the place of `name`, and the original.
#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

// Faults begin here. Before, NVIDIA's runtime registers the kernels, and checks no allocation.
WRAP(int, main, int count, char **arguments) {
    const char *fault = getenv("OCTET_FAULT");
    if (fault != NULL) {
        sscanf(fault, "%15s %ld%c", kind, &chosen, &lasting);
    }
    return __real_main(count, arguments);
}

// A failed write leaves a part of its bytes behind, as one to a full disk does.
WRAP(ssize_t, write, int descriptor, const void *bytes, size_t size) {
    if (overflows(size)) {
        return -1;
    }
    const bool fails = strikes_file("write", ENOSPC);
    const ssize_t written = __real_write(descriptor, bytes, fails ? size / 2 : size);
    return fails ? -1 : written;
}

WRAP(int, fflush, FILE *stream) {
    if (stream == stdout || !strikes_file("write", ENOSPC)) {
        return __real_fflush(stream);
    }
    __real_fflush(stream);
    ftruncate(fileno(stream), ftello(stream) - 3);
    errno = ENOSPC;
    return EOF;
}

WRAP(int, open, const char *path, int flags, mode_t mode) {
    return (flags & O_CREAT) && strikes_file("write", ENOSPC) ? -1 : __real_open(path, flags, mode);
}

WRAP(FILE *, fopen, const char *path, const char *mode) {
    return mode[0] != 'r' && strikes_file("write", ENOSPC) ? NULL : __real_fopen(path, mode);
}

WRAP(int, mkdir, const char *path, mode_t mode) {
    return strikes_file("write", ENOSPC) ? -1 : __real_mkdir(path, mode);
}

WRAP(int, remove, const char *path) {
    return strikes_file("write", EROFS) ? -1 : __real_remove(path);
}

// Nothing here has to outlast the machine, so the sync itself is left out.
WRAP(int, fsync, int descriptor) {
    char link[32];
    char path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    report("sync", readlink(link, path, sizeof path - 1) > 0 ? path : link, "");
    return strikes_file("sync", EIO) ? -1 : 0;
}

WRAP(int, rename, const char *from, const char *to) {
    report("rename", from, to);
    return strikes_file("rename", EIO) ? -1 : __real_rename(from, to);
}

WRAP(int, statvfs, const char *path, struct statvfs *disk) {
    const int result = __real_statvfs(path, disk);
    if (strcmp(kind, "disk") == 0 || strcmp(kind, "room") == 0) {
        disk->f_frsize = 1;
        disk->f_bavail = (fsblkcnt_t)(strcmp(kind, "disk") == 0 ? chosen : room_left());
    }
    return result;
}

WRAP(int, renameat2, int from_folder, const char *from, int to_folder, const char *to,
     unsigned flags) {
    if (getenv("OCTET_NO_EXCHANGE") != NULL) {
        errno = EINVAL;
        return -1;
    }
    report("rename", from, to);
    return __real_renameat2(from_folder, from, to_folder, to, flags);
}

WRAP(int, flock, int descriptor, int operation) {
    if (strcmp(kind, "nolock") == 0) {
        errno = ENOLCK;
        return -1;
    }
    return strcmp(kind, "nfs") == 0 ? 0 : __real_flock(descriptor, operation);
}

// Time stands still, so that equal runs leave equal bytes.
WRAP(int, clock_gettime, clockid_t clock, struct timespec *now) {
    *now = (struct timespec){.tv_sec = 1};
    return strcmp(kind, "interrupt") == 0 ? __real_clock_gettime(clock, now) : 0;
}

WRAP(time_t, time, time_t *now) {
    (void)now;
    return 1;
}

WRAP(void *, mmap, void *at, size_t size, int access, int flags, int descriptor, off_t offset) {
    return strikes("allocation", ENOMEM) ? MAP_FAILED
                                         : __real_mmap(at, size, access, flags, descriptor, offset);
}

// These are defined and not wrapped, so that they fail inside the libraries too.
#ifdef OCTET_SANITIZE
#define ORIGINAL(name) __interceptor_##name
#else
#define ORIGINAL(name) __libc_##name
#endif
// NOLINTBEGIN(bugprone-macro-parentheses): the lists bring their own
#define ALLOCATOR(name, parameters, arguments)                                                     \
    void *ORIGINAL(name) parameters;                                                               \
    __attribute__((visibility("default"))) void *name parameters {                                 \
        return kind[0] != '\0' && strikes("allocation", ENOMEM) ? NULL : ORIGINAL(name) arguments; \
    }
// NOLINTEND(bugprone-macro-parentheses)

ALLOCATOR(malloc, (size_t size), (size))
ALLOCATOR(calloc, (size_t count, size_t size), (count, size))
ALLOCATOR(realloc, (void *memory, size_t size), (memory, size))

// NOLINTEND(bugprone-reserved-identifier,readability-*)
