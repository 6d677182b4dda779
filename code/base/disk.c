#include "base/disk.h"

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
