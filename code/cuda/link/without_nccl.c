// Stands in for nccl.c in a build without NCCL's header.
#include "cuda/link/collectives.h"

int nccl_version(void) {
    return 0;
}

Status nccl_open(Team *team, cudaStream_t stream, Collectives **all) {
    (void)team, (void)stream;
    *all = NULL;
    return nccl_wait(NULL);
}

Status nccl_wait(Collectives *all) {
    (void)all;
    return BAD_INPUT("octet was built without NCCL, which joins GPUs; install libnccl-dev and "
                     "build again");
}

void nccl_close(Collectives *all) {
    (void)all;
}
