#include "base/file.h"

#include "base/memory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static Status cannot(const char *verb, const char *path) {
    return FAILED("cannot %s %s: %s", verb, path, strerror(errno));
}

Status path_unreadable(const char *path) {
    const bool starved = errno == ENOMEM || errno == EMFILE || errno == ENFILE;
    error_set("cannot read %s: %s", path, strerror(errno));
    return starved ? STATUS_FAILED : STATUS_BAD_INPUT;
}

bool path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool error_was(int number) {
    return path_has_suffix(error_message(), strerror(number));
}

bool path_is_taken(const char *path) {
    return lstat(path, &(struct stat){0}) == 0;
}

bool path_is_link(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0 && S_ISLNK(info.st_mode);
}

bool same_file(const char *a, const char *b) {
    struct stat first;
    struct stat second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

bool path_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool folder_holds(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && path_exists(path);
}

bool path_has_suffix(const char *path, const char *suffix) {
    const size_t length = strlen(path);
    const size_t suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(path + length - suffix_length, suffix) == 0;
}

bool is_whole_or_partial(const char *name, const char *whole) {
    const size_t length = strlen(whole);
    return strncmp(name, whole, length) == 0 &&
           (name[length] == '\0' || strcmp(name + length, PARTIAL_SUFFIX) == 0);
}

Status path_join(const char *folder, const char *name, char **path) {
    if (name[0] == '/' || folder[0] == '\0' || strcmp(folder, ".") == 0) {
        return text_format(path, "%s", name);
    }
    return text_format(path, "%s%s%s", folder, path_has_suffix(folder, "/") ? "" : "/", name);
}

Status path_parent(const char *path, char **folder) {
    char *copy;
    TRY(text_format(&copy, "%s", path));
    const Status status = text_format(folder, "%s", dirname(copy));
    free(copy);
    return status;
}

static Status map_descriptor(int descriptor, const char *path, size_t most_bytes,
                             MappedFile *file) {
    struct stat info;
    if (fstat(descriptor, &info) != 0) {
        return path_unreadable(path);
    }
    if (!S_ISREG(info.st_mode)) {
        return BAD_INPUT("cannot read %s: %s", path,
                         S_ISDIR(info.st_mode) ? "it is a folder" : "not a regular file");
    }
    const size_t size = (size_t)info.st_size;
    if (size > most_bytes) {
        return BAD_INPUT("%s is over the limit of %zu MiB", path, most_bytes >> 20);
    }
    const void *bytes = size > 0 ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : "";
    if (bytes == MAP_FAILED) {
        return cannot("map", path);
    }
    *file = (MappedFile){.bytes = bytes, .size = size};
    return STATUS_OK;
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
static int open_to_read(const char *path) {
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

Status file_map(const char *path, MappedFile *file) {
    return file_map_within(path, SIZE_MAX, file);
}

Status file_map_within(const char *path, size_t most_bytes, MappedFile *file) {
    *file = (MappedFile){0};
    const int descriptor = open_to_read(path);
    if (descriptor < 0) {
        return path_unreadable(path);
    }
    const Status status = map_descriptor(descriptor, path, most_bytes, file);
    close(descriptor);
    return status;
}

void file_unmap(MappedFile *file) {
    if (file->size > 0) {
        munmap((void *)file->bytes, file->size);
    }
    *file = (MappedFile){0};
}

Status held_file_open(const char *folder, const char *name, HeldFile *file) {
    *file = (HeldFile){0};
    TRY(path_join(folder, name, &file->path));
    file->descriptor = open_to_read(file->path);
    if (file->descriptor >= 0) {
        return STATUS_OK;
    }
    const Status status = path_unreadable(file->path);
    free(file->path);
    file->path = NULL;
    return status;
}

Status held_file_map(const HeldFile *file, MappedFile *mapped) {
    *mapped = (MappedFile){0};
    return map_descriptor(file->descriptor, file->path, SIZE_MAX, mapped);
}

void held_file_close(HeldFile *file) {
    if (file->path != NULL) {
        close(file->descriptor);
    }
    free(file->path);
    *file = (HeldFile){0};
}

size_t file_read_start(const char *path, char *bytes, size_t size) {
    const int descriptor = open_to_read(path);
    const ssize_t count = descriptor >= 0 ? read(descriptor, bytes, size - 1) : 0;
    if (descriptor >= 0) {
        close(descriptor);
    }
    const size_t length = count > 0 ? (size_t)count : 0;
    bytes[length] = '\0';
    return length;
}

bool file_starts_with(const char *path, const char *start) {
    char bytes[1024];
    file_read_start(path, bytes, sizeof bytes);
    return strncmp(bytes, start, strlen(start)) == 0;
}

// A file that has the temporary name already may be a user's, or another octet's.
static Status create_partial(AtomicFile *file) {
    for (int copy = 1; file->descriptor < 0; copy++) {
        free(file->partial_path);
        file->partial_path = NULL;
        TRY(text_format(&file->partial_path, copy > 1 ? "%s%s-%d" : "%s%s", file->path,
                        PARTIAL_SUFFIX, copy));
        file->descriptor = open(file->partial_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file->descriptor < 0 && errno != EEXIST) {
            return cannot("write", file->path);
        }
    }
    return STATUS_OK;
}

Status atomic_file_open(const char *path, AtomicFile *file) {
    *file = (AtomicFile){.descriptor = -1};
    Status status = text_format(&file->path, "%s", path);
    if (status == STATUS_OK) {
        status = create_partial(file);
    }
    if (status != STATUS_OK) {
        atomic_file_close(file, status);
    }
    return status;
}

Status atomic_file_write(AtomicFile *file, const void *bytes, size_t size) {
    const char *next = bytes;
    while (size > 0) {
        const ssize_t written = write(file->descriptor, next, size);
        if (written < 0 && errno != EINTR) {
            return cannot("write", file->path);
        }
        if (written > 0) {
            next += written;
            size -= (size_t)written;
        }
    }
    return STATUS_OK;
}

Status atomic_file_close(AtomicFile *file, Status status) {
    if (file->descriptor >= 0) {
        if (status == STATUS_OK && fsync(file->descriptor) != 0) {
            status = cannot("sync", file->path);
        }
        if (close(file->descriptor) != 0 && status == STATUS_OK) {
            status = cannot("write", file->path);
        }
        if (status == STATUS_OK) {
            status = path_publish(file->partial_path, file->path);
        }
        if (status != STATUS_OK) {
            unlink(file->partial_path);
        }
    }
    free(file->path);
    free(file->partial_path);
    *file = (AtomicFile){.descriptor = -1};
    return status;
}

Status file_write(const char *path, const void *bytes, size_t size) {
    AtomicFile file;
    TRY(atomic_file_open(path, &file));
    return atomic_file_close(&file, atomic_file_write(&file, bytes, size));
}

Status folder_sync(const char *folder) {
    const int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) {
        return cannot("sync", folder);
    }
    // EINVAL: this file system cannot sync a folder, and orders its renames as well as it can.
    const bool synced = fsync(descriptor) == 0 || errno == EINVAL;
    const Status status = synced ? STATUS_OK : cannot("sync", folder);
    close(descriptor);
    return status;
}

Status path_publish(const char *from, const char *to) {
    char *folder;
    TRY(path_parent(to, &folder));
    const Status status = rename(from, to) == 0 ? folder_sync(folder) : cannot("create", to);
    free(folder);
    return status;
}

// A plain rename replaces a file or an empty folder. An earlier folder trades places with the new
// one, or on a file system that cannot do that, moves to `aside` first.
Status path_replace(const char *staged, const char *aside, const char *path) {
    if (rename(staged, path) == 0) {
        return STATUS_OK;
    }
    if (errno != ENOTEMPTY && errno != EEXIST) {
        return cannot("create", path);
    }
    if (renameat2(AT_FDCWD, staged, AT_FDCWD, path, RENAME_EXCHANGE) == 0) {
        return STATUS_OK;
    }
    if (rename(path, aside) == 0 && rename(staged, path) == 0) {
        return STATUS_OK;
    }
    const Status status = cannot("replace", path);
    (void)rename(aside, path);
    return status;
}

static Status make_inside(const char *parent, const char *path) {
    if (!path_exists(parent)) {
        TRY(folder_make(parent));
    }
    if (mkdir(path, 0777) != 0 && !(errno == EEXIST && path_is_folder(path))) {
        return cannot("create the folder", path);
    }
    // Only a folder that can be read can be synced.
    if (access(parent, R_OK) == 0 && folder_sync(parent) != STATUS_OK) {
        error_prefix("cannot create the folder %s", path);
        return STATUS_FAILED;
    }
    return STATUS_OK;
}

Status folder_make(const char *path) {
    if (path_is_folder(path)) {
        return STATUS_OK;
    }
    char *parent;
    TRY(path_parent(path, &parent));
    const Status status = make_inside(parent, path);
    free(parent);
    return status;
}

int path_missing_levels(const char *path) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    int levels = 0;
    for (char *folder = copy; !path_is_taken(folder) && strcmp(folder, ".") != 0;
         folder = dirname(folder)) {
        levels++;
    }
    return levels;
}

void folder_unmake(const char *path, int levels) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    for (char *folder = copy; levels-- > 0; folder = dirname(folder)) {
        rmdir(folder);
    }
}

Status folder_visit(const char *folder, Status (*visit)(const char *path, void *context),
                    void *context) {
    DIR *listing = opendir(folder);
    if (listing == NULL) {
        return errno == ENOENT ? STATUS_OK : path_unreadable(folder);
    }
    const char *slash = path_has_suffix(folder, "/") ? "" : "/";
    Status status = STATUS_OK;
    for (struct dirent *entry; status == STATUS_OK && (entry = readdir(listing)) != NULL;) {
        char path[PATH_MAX + NAME_MAX + 2];
        snprintf(path, sizeof path, "%s%s%s", folder, slash, entry->d_name);
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) {
            status = visit(path, context);
        }
    }
    closedir(listing);
    return status;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    return remove(path);
}

Status path_remove(const char *path) {
    enum { OPEN_FOLDERS = 16 };
    if (nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT) {
        return cannot("remove", path);
    }
    return STATUS_OK;
}
