#include "cuda/matmul/blas.h"

#include "cuda/runtime/library.h"

#define TEXT(number) #number
#define LIBRARY_NAME(major) "libcublasLt.so." TEXT(major)
#define LIBRARY LIBRARY_NAME(CUBLAS_VER_MAJOR)

static Status find_function(void *library, const char *name, void *function_pointer) {
    if (!library_find(library, name, function_pointer)) {
        return BAD_INPUT(LIBRARY " has no %s; install the one of CUDA 12.4 or later", name);
    }
    return STATUS_OK;
}

Status blas_load(Blas *blas) {
    void *library = library_open(LIBRARY);
    if (library == NULL) {
        return BAD_INPUT("cannot load " LIBRARY
                         "; install cuBLAS, or add its folder to LD_LIBRARY_PATH");
    }
#define FIND(name) TRY(find_function(library, #name, &blas->name));
    BLAS_FUNCTIONS(FIND)
#undef FIND
    return STATUS_OK;
}
