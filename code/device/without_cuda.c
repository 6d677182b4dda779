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

int cuda_count(void) {
    return 0;
}

Status cuda_link_open(Backend *backend, Team *team, Link **link) {
    (void)team, (void)link;
    return cuda_open_planner(&backend);
}

void cuda_forgo(Backend *backend, OptionalLibrary library) {
    (void)backend, (void)library;
}

void cuda_select(Backend *backend) {
    (void)backend;
}

void *cuda_current_context(void) {
    return NULL;
}

void cuda_set_context(void *context) {
    (void)context;
}

void cuda_list_versions(void (*note)(void *context, const char *name, const char *version),
                        void *context) {
    (void)note, (void)context;
}
