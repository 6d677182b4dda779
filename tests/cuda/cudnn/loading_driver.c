// The driver's functions from which cuDNN wants a handle. Any but NULL will do, as nothing is run.

#define GIVES_HANDLE(name)                                                                         \
    int name(void **handle) {                                                                      \
        *handle = (void *)handle;                                                                  \
        return 0;                                                                                  \
    }

GIVES_HANDLE(cuLibraryLoadData)
GIVES_HANDLE(cuLibraryGetKernel)
GIVES_HANDLE(cuKernelGetFunction)
GIVES_HANDLE(cuModuleGetFunction)
