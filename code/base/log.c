#include "base/log.h"

#include "base/clock.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const double TERMINAL_INTERVAL = 0.1; // seconds between progress lines
static const double PLAIN_INTERVAL = 5.0;

// Both are guarded by the lock of stderr.
static bool progress_on_screen;
static double progress_shown_at; // 0 before the first line of a piece of work

static bool is_muted;

void log_set_muted(bool muted) {
    is_muted = muted;
}

static void erase_progress(void) {
    if (progress_on_screen) {
        fputs("\r\033[K", stderr);
        progress_on_screen = false;
    }
}

// A line that wrapped could not be rewritten.
static int terminal_columns(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void log_line(const char *format, ...) {
    if (is_muted) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    flockfile(stderr);
    erase_progress();
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    funlockfile(stderr);
    va_end(arguments);
}

void log_progress(const char *format, ...) {
    if (is_muted) {
        return;
    }
    char line[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);

    const bool terminal = isatty(STDERR_FILENO);
    const double now = clock_seconds();
    flockfile(stderr);
    if (progress_shown_at == 0 ||
        now - progress_shown_at >= (terminal ? TERMINAL_INTERVAL : PLAIN_INTERVAL)) {
        progress_shown_at = now;
        if (terminal) {
            fprintf(stderr, "\r%.*s\033[K", terminal_columns() - 1, line);
            progress_on_screen = true;
        } else {
            fprintf(stderr, "%s\n", line);
        }
    }
    funlockfile(stderr);
}

void log_progress_end(void) {
    flockfile(stderr);
    erase_progress();
    progress_shown_at = 0;
    funlockfile(stderr);
}
