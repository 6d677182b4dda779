// Messages and the progress line. All of it goes to standard error, and is escaped if that is a
// terminal (base/terminal.h).
#pragma once

#include "base/error.h"

#include <stdbool.h>

// Prints one line, above the progress line if there is one.
void log_line(const char *format, ...) PRINTF_LIKE(1);

// Shows how the work is going, and may be called as often as is convenient. On a terminal one line
// is rewritten in place; anywhere else a plain line is printed every few seconds.
void log_progress(const char *format, ...) PRINTF_LIKE(1);

// Removes the progress line.
void log_progress_end(void);

// A launcher relays its ranks' standard error to what may be a terminal, so theirs is escaped too.
void log_set_relayed(bool relayed);

// A muted process prints neither lines nor progress. Set this while no other thread logs.
void log_set_muted(bool muted);
