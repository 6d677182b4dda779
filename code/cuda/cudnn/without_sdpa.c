// In place of sdpa.cu, where the headers of cuDNN or of its front end were not found.
#include "cuda/cudnn/sdpa.h"

static Status not_built(void) {
    return FAILED("this octet was built without it");
}

Status sdpa_load(int *version) {
    *version = 0;
    return not_built();
}

Status sdpa_open(cudaStream_t stream, int capability, Sdpa **sdpa) {
    (void)stream, (void)capability, (void)sdpa;
    return not_built();
}

void sdpa_close(Sdpa *sdpa) {
    (void)sdpa;
}

Status sdpa_plan(Sdpa *sdpa, const SdpaShape *shape, const SdpaPlan **plan,
                 size_t *workspace_bytes) {
    (void)sdpa, (void)shape, (void)plan;
    *workspace_bytes = 0;
    return not_built();
}

Status sdpa_run(Sdpa *sdpa, const SdpaPlan *plan, const SdpaMemory *memory) {
    (void)sdpa, (void)plan, (void)memory;
    return not_built();
}
