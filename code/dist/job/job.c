#include "dist/job/job.h"

#include "dist/job/engine.h"
#include "dist/launcher.h"

#include <math.h>
#include <signal.h>
#include <unistd.h>

static Team job;

static void give_up(int number) {
    static const char message[] = "octet: another rank has died or hangs: not all of them started "
                                  "or ended within distributed.timeout\n";
    (void)number;
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(STATUS_FAILED);
}

// For the calls that MPI and NCCL have no way to poll. 0 lifts the limit.
static void limit_wait(double seconds) {
    signal(SIGALRM, give_up);
    alarm((unsigned)ceil(seconds));
}

static Status start(Launcher launcher, double timeout) {
    Collectives *host;
    RankPlace local;
    limit_wait(timeout);
    const Status status = engine_start(timeout, &host, &local);
    limit_wait(0);
    if (status != STATUS_OK) {
        error_prefix("%s started %d ranks", launcher.name, launcher.place.ranks);
        return status;
    }
    if (host->place.ranks != launcher.place.ranks) {
        engine_stop();
        return BAD_INPUT("%s started %d ranks, and %s finds %d; use the mpirun of the MPI that "
                         "octet was built with, or srun --mpi=pmix",
                         launcher.name, launcher.place.ranks, host->engine, host->place.ranks);
    }
    TRY(team_create(host, local, &job));
    job.limit_wait = limit_wait;
    return STATUS_OK;
}

Status job_join(double timeout, Team **team) {
    static bool tried;
    const Launcher launcher = launcher_find();
    Status status = STATUS_OK;
    if (launcher.name != NULL && !tried) {
        tried = true;
        status = start(launcher, timeout);
    }
    *team = job.host != NULL ? &job : NULL;
    return status;
}

void job_leave(int exit_status) {
    if (job.host == NULL) {
        return;
    }
    team_destroy(&job);
    limit_wait(job.host->timeout);
    if (job.broken) {
        engine_abort(exit_status);
    } else {
        engine_stop();
    }
    limit_wait(0);
}
