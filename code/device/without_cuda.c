// Stands in for cuda/ in a build without it.
#include "cuda/backend.h"

Status cuda_open_planner(Backend **backend) {
    *backend = NULL;
    return BAD_INPUT("octet was built without CUDA");
}

Status cuda_open(int index, Backend **backend) {
    (void)index;
    return cuda_open_planner(backend);
}
