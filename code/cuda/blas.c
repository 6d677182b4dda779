#include "cuda/blas.h"

#include <dlfcn.h>
#include <string.h>

#define TEXT(number) #number
#define LIBRARY_NAME(major) "libcublasLt.so." TEXT(major)
#define LIBRARY LIBRARY_NAME(CUBLAS_VER_MAJOR)

static Status find_function(void *library, const char *name, void *function_pointer) {
    void *address = dlsym(library, name);
    if (address == NULL) {
        return BAD_INPUT(LIBRARY " has no %s; install the one of CUDA 12.4 or later", name);
    }
    memcpy(function_pointer, &address, sizeof address); // ISO C has no cast for this
    return STATUS_OK;
}

Status blas_load(Blas *blas) {
    // The loader's own search comes first, and then the toolkit that built the program.
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        library = dlopen(OCTET_CUDA_LIBRARIES "/" LIBRARY, RTLD_NOW | RTLD_LOCAL);
    }
    if (library == NULL) {
        return BAD_INPUT("cannot load " LIBRARY
                         "; install cuBLAS, or add its folder to LD_LIBRARY_PATH");
    }
#define FIND(name) TRY(find_function(library, #name, &blas->name));
    BLAS_FUNCTIONS(FIND)
#undef FIND
    return STATUS_OK;
}
