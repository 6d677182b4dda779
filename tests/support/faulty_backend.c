#include "support/faulty_backend.h"

BackendOps faulty_ops;
const BackendOps *sound_ops;

void make_faulty(Backend *backend) {
    sound_ops = backend->ops;
    faulty_ops = *sound_ops;
    backend->ops = &faulty_ops;
}
