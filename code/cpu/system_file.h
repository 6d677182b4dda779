// Numbers in the files of /proc and /sys.
#pragma once

#include <stddef.h>

// Number `index` of those after `label` at the start of a line; SIZE_MAX if there is none.
size_t system_number(const char *path, const char *label, int index);
