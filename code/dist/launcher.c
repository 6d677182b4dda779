#include "dist/launcher.h"

#include <limits.h>
#include <stdlib.h>

typedef struct {
    const char *name;
    const char *sign; // a variable that only this launcher sets
    const char *rank, *ranks;
} Variables;

// Slurm comes last, since a launcher inside a job inherits its variables. Those of a step are used
// because a batch script itself, which is one process, has SLURM_NTASKS.
static const Variables LAUNCHERS[] = {
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"},
    {"mpiexec", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"},
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};

// -1 if it is not set.
static int number_in(const char *variable) {
    const char *text = getenv(variable);
    const long number = text != NULL && *text != '\0' ? strtol(text, NULL, 10) : -1;
    return number >= 0 && number <= INT_MAX ? (int)number : -1;
}

bool launcher_is_present(void) {
    bool present = false;
    for (int i = 0; i < COUNT_OF(LAUNCHERS); i++) {
        present |= getenv(LAUNCHERS[i].sign) != NULL;
    }
    return present;
}

Launcher launcher_find(void) {
    const int alone = number_in("OCTET_ALONE");
    for (int i = 0; i < COUNT_OF(LAUNCHERS) && alone <= 0; i++) {
        const Variables *launcher = &LAUNCHERS[i];
        if (getenv(launcher->sign) != NULL) {
            const RankPlace place = {number_in(launcher->rank), number_in(launcher->ranks)};
            const bool is_job = place.ranks > 1 || (place.ranks == 1 && alone == 0);
            return is_job ? (Launcher){launcher->name, place} : (Launcher){0};
        }
    }
    return (Launcher){0};
}
