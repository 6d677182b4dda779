#include "hub/download.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"
#include "hub/checksum.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { MOST_FRUITLESS_TRIES = 4, PAUSE_MICROSECONDS = 100000, LEAST_SHOWN_BYTES = 1 << 20 };

typedef struct {
    const RemoteFile *file;
    char *path;
    int descriptor;
    int64_t held;     // bytes from the start that are on the disk
    int64_t received; // by this process, since `started`
    double started;
} Partial;

static Status cannot_write(const char *path) {
    return FAILED("cannot write %s: %s", path, strerror(errno));
}

static void show_progress(const Partial *partial) {
    const RemoteFile *file = partial->file;
    const double seconds = clock_seconds() - partial->started + 1e-3;
    if (file->size >= LEAST_SHOWN_BYTES) {
        log_progress("fetch   %s: %s of %s, %s/s", file->name,
                     readable_bytes((size_t)partial->held).text,
                     readable_bytes((size_t)file->size).text,
                     readable_bytes((size_t)((double)partial->received / seconds)).text);
    }
}

static Status write_part(void *context, int64_t offset, Text part) {
    Partial *partial = context;
    if ((int64_t)part.size > partial->file->size - offset) {
        return FAILED("the hub sends more of %s than the size that it gave", partial->file->name);
    }
    for (size_t done = 0; done < part.size;) {
        const ssize_t written =
            pwrite(partial->descriptor, part.bytes + done, part.size - done, offset + (off_t)done);
        if (written < 0 && errno != EINTR) {
            return cannot_write(partial->path);
        }
        done += (size_t)max_i64(written, 0);
    }
    partial->held = max_i64(partial->held, offset + (int64_t)part.size);
    partial->received += (int64_t)part.size;
    show_progress(partial);
    return STATUS_OK;
}

static Status check_room(const Partial *partial) {
    const size_t needed = (size_t)(partial->file->size - partial->held);
    struct statvfs disk;
    if (statvfs(partial->path, &disk) != 0 || disk.f_blocks == 0 ||
        needed <= disk.f_bavail * disk.f_frsize) {
        return STATUS_OK;
    }
    return FAILED("%s needs %s, and the disk of %s has %s free; make room, or set HF_HUB_CACHE to "
                  "a folder elsewhere",
                  partial->file->name, readable_bytes(needed).text, partial->path,
                  readable_bytes(disk.f_bavail * disk.f_frsize).text);
}

// Each try starts at the hub, since the address that it redirects to expires.
static Status receive(Http *http, Partial *partial) {
    const RemoteFile *file = partial->file;
    TRY(check_room(partial));
    for (int fruitless = 0; partial->held < file->size;) {
        const int64_t before = partial->held;
        HttpAnswer answer;
        TRY(http_get(http, file->route, before, (HttpSink){write_part, partial}, &answer));
        fruitless = partial->held > before ? 0 : fruitless + 1;
        if (fruitless == MOST_FRUITLESS_TRIES) {
            if (answer.code != 0) {
                error_set("the hub answers with HTTP %ld, and without the rest", answer.code);
            }
            return FAILED("cannot fetch %s: %s; the same command goes on from %s", file->name,
                          error_message(), readable_bytes((size_t)partial->held).text);
        }
        usleep((useconds_t)(fruitless * fruitless * PAUSE_MICROSECONDS));
    }
    return STATUS_OK;
}

// What an earlier process left may be damaged, so a file that began with that has a second try.
static Status complete(Http *http, Partial *partial) {
    const RemoteFile *file = partial->file;
    struct stat info;
    if (partial->descriptor < 0 || fstat(partial->descriptor, &info) != 0) {
        return cannot_write(partial->path);
    }
    partial->held = min_i64(info.st_size, file->size);
    for (int tries = partial->held > 0 ? 2 : 1; tries > 0; tries--) {
        if (ftruncate(partial->descriptor, partial->held) != 0) {
            return cannot_write(partial->path);
        }
        TRY(receive(http, partial));
        bool matches;
        TRY(checksum_matches(partial->descriptor, partial->path, file->size, file->hash, &matches));
        if (matches) {
            return fsync(partial->descriptor) == 0 ? STATUS_OK : cannot_write(partial->path);
        }
        partial->held = 0;
    }
    return FAILED("%s does not match the hub's hash of it, and was not kept; try again",
                  file->name);
}

static Status download_alone(Http *http, const RemoteFile *file, const char *path) {
    Partial partial = {.file = file, .started = clock_seconds()};
    TRY(text_format(&partial.path, "%s.incomplete", path));
    partial.descriptor = open(partial.path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    Status status = complete(http, &partial);
    log_progress_end();
    if (partial.descriptor >= 0) {
        close(partial.descriptor);
        if (status == STATUS_OK) {
            status = path_publish(partial.path, path);
        } else if (partial.held == 0) {
            unlink(partial.path);
        }
    }
    if (status == STATUS_OK && file->size >= LEAST_SHOWN_BYTES) {
        log_line("fetched %s, %s", file->name, readable_bytes((size_t)file->size).text);
    }
    free(partial.path);
    return status;
}

// On a file system without locks there is no waiting: the hash still guards the result.
static Status wait_for_turn(int lock, const char *name) {
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (interrupt_signal() != 0) {
            return FAILED("interrupted");
        }
        log_progress("fetch   %s: waiting for another process that is fetching it", name);
        usleep(PAUSE_MICROSECONDS);
    }
    return STATUS_OK;
}

Status download(Http *http, const RemoteFile *file, const char *path, const char *lock) {
    const int descriptor = open(lock, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0664);
    if (descriptor < 0) {
        return cannot_write(lock);
    }
    Status status = wait_for_turn(descriptor, file->name);
    log_progress_end();
    if (status == STATUS_OK && !path_exists(path)) {
        status = download_alone(http, file, path);
    }
    close(descriptor);
    return status;
}
