// A report as one HTML page, which runs no script and fetches nothing.
#pragma once

#include "report/roster.h"

#include <stdio.h>

// The stream's errors are the caller's to notice.
Status page_write(FILE *out, const Roster *roster, const char *title);

// Whether page_write made this file.
bool page_is_ours(const char *path);
