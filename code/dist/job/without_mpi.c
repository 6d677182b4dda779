// Stands in for mpi.c in a build without it.
#include "dist/job/engine.h"
#include "dist/job/job.h"

bool job_has_mpi(void) {
    return false;
}

Status engine_start(double timeout, Collectives **host, RankPlace *local) {
    (void)timeout, (void)host, (void)local;
    return BAD_INPUT(
        "this octet was built without MPI, so they would be clashing copies; install "
        "libopenmpi-dev and build again, or set OCTET_ALONE=1 if each is to work alone");
}

void engine_stop(void) {
}

void engine_abort(int exit_status) {
    (void)exit_status;
}
