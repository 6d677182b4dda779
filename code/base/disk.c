#include "base/disk.h"

#include "base/hash.h"
#include "base/size.h"

#include <fcntl.h>
#include <unistd.h>

Status disk_read(int descriptor, const char *path, int64_t offset, size_t size, void *bytes) {
    for (size_t done = 0; done < size;) {
        const ssize_t got =
            pread(descriptor, (char *)bytes + done, size - done, offset + (off_t)done);
        if (got == 0) {
            return BAD_INPUT("%s is truncated: it ends before byte %lld", path,
                             (long long)offset + (long long)size);
        }
        if (got < 0 && errno != EINTR) {
            return path_unreadable(path);
        }
        done += got > 0 ? (size_t)got : 0;
    }
    return STATUS_OK;
}

// Nothing stays open, since a data set may have more files than a process may have descriptors.
Status disk_read_path(const char *path, int64_t offset, size_t size, void *bytes) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return path_unreadable(path);
    }
    const Status status = disk_read(descriptor, path, offset, size, bytes);
    close(descriptor);
    return status;
}

Status disk_hash(const HeldFile *file, int64_t offset, size_t size, uint64_t seed, uint64_t *hash) {
    const int64_t end =
        size == WHOLE_FILE ? lseek(file->descriptor, 0, SEEK_END) : offset + (int64_t)size;
    if (end < 0) {
        return path_unreadable(file->path);
    }
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_64bits_reset_withSeed(&state, seed);
    char piece[1 << 16];
    for (; offset < end; offset += (int64_t)sizeof piece) {
        const size_t count = (size_t)min_i64(sizeof piece, end - offset);
        TRY(disk_read(file->descriptor, file->path, offset, count, piece));
        XXH3_64bits_update(&state, piece, count);
    }
    *hash = XXH3_64bits_digest(&state);
    return STATUS_OK;
}
