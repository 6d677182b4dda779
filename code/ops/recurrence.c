#include "ops/recurrence.h"

const char *squash_name(Squash squash) {
    static const char *const names[SQUASH_COUNT] = {"tanh", "pade", "softsign", "hardtanh"};
    return names[squash];
}
