// What a back end has launched, and the memory that those launches read and wrote. A tensor counts
// once for each pass over it. Vectors are left out, and so is whatever a launch reads again while a
// cache should still hold it.
#pragma once

#include <stdint.h>

typedef struct {
    int64_t launches;
    double bytes;
} Traffic;

static inline void traffic_add_launch(Traffic *traffic, double bytes) {
    traffic->launches++;
    traffic->bytes += bytes;
}
