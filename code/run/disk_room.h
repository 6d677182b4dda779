// Whether a run's saves fit its disk, and making them fit. These are for rank 0 alone.
#pragma once

#include "run/run.h"

// Fails, before anything is changed, unless pruning can make room for each save that is planned.
// `*has_room_for_more` says whether one that the clock calls for would fit too.
Status disk_room_check(const Run *run, bool *has_room_for_more);

// Whether a checkpoint and the best weights both fit without pruning.
bool disk_room_is_ample(const Run *run);

typedef enum { ROOM_FOR_METRICS, ROOM_FOR_WEIGHTS, ROOM_FOR_CHECKPOINT } RoomFor;

// Prunes old checkpoints, unless run.keep is 0, until there is that much room.
Status disk_room_make(const Run *run, RoomFor purpose);

// Whether the latest error was for want of room. Any rank may ask.
bool disk_was_full(void);

// For a write that failed: prunes one if the disk was fuller than it said, as under a quota.
// Leaves the error message as it was unless there is reason to try again.
bool disk_room_retry(const Run *run);
