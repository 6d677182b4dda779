#include "cuda/runtime/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

void *library_open(const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", OCTET_CUDA_LIBRARIES, name);
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    return library != NULL ? library : dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

void *library_if_loaded(const char *name) {
    return dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
}

bool library_find(void *library, const char *name, void *function_pointer) {
    void *address = dlsym(library, name);
    memcpy(function_pointer, &address, sizeof address); // ISO C has no cast for this
    return address != NULL;
}
