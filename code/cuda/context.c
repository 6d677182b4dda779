// The runtime cannot put a thread's device back as it was: it reports device 0 for a thread that
// has none, and selecting that would take memory there. The driver can.
#include "cuda/backend.h"

#include "cuda/runtime/library.h"

#include <cuda.h>

static bool find_in_driver(const char *name, void *function_pointer) {
    void *driver = library_if_loaded("libcuda.so.1");
    return driver != NULL && library_find(driver, name, function_pointer);
}

void *cuda_current_context(void) {
    __typeof__(cuCtxGetCurrent) *get_current;
    CUcontext context = NULL;
    const bool known =
        find_in_driver("cuCtxGetCurrent", &get_current) && get_current(&context) == CUDA_SUCCESS;
    return known ? context : NULL;
}

void cuda_set_context(void *context) {
    __typeof__(cuCtxSetCurrent) *set_current;
    if (find_in_driver("cuCtxSetCurrent", &set_current)) {
        set_current(context);
    }
}
