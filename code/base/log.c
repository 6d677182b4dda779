#include "base/log.h"

#include "base/clock.h"
#include "base/size.h"
#include "base/terminal.h"
#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const double TERMINAL_INTERVAL = 0.1; // seconds between progress lines
static const double PLAIN_INTERVAL = 5.0;

enum { PROGRESS_BYTES = 256, USUAL_LINE_BYTES = 1024 };

// Both are guarded by the lock of stderr.
static bool progress_on_screen;
static double progress_shown_at; // 0 before the first line of a piece of work

static bool is_muted, is_relayed;

void log_set_relayed(bool relayed) {
    is_relayed = relayed;
}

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

// The line has its line end.
static void write_line(const char *line, size_t size) {
    if (is_relayed || isatty(STDERR_FILENO)) {
        terminal_write(line, size, stderr);
    } else {
        fwrite(line, 1, size, stderr);
    }
}

static void rewrite_progress(const char *line) {
    char shown[MOST_ESCAPE_BYTES * PROGRESS_BYTES];
    const size_t size = terminal_escape(line, strcspn(line, "\n"), shown);
    const size_t room = (size_t)terminal_columns() - 1;
    fprintf(stderr, "\r%.*s\033[K", (int)utf8_complete_prefix(shown, size < room ? size : room),
            shown);
    progress_on_screen = true;
}

// A line may have to say that memory has run out, so only a long one takes any.
void log_line(const char *format, ...) {
    if (is_muted) {
        return;
    }
    char usual[USUAL_LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)max_i64(vsnprintf(usual, sizeof usual, format, arguments), 0);
    va_end(arguments);
    char *longer = size < sizeof usual ? NULL : malloc(size + 1);
    if (longer != NULL) {
        va_start(arguments, format);
        vsnprintf(longer, size + 1, format, arguments);
        va_end(arguments);
    } else if (size >= sizeof usual) {
        size = sizeof usual - 1;
    }
    char *line = longer != NULL ? longer : usual;
    line[size] = '\n';

    flockfile(stderr);
    erase_progress();
    write_line(line, size + 1);
    funlockfile(stderr);
    free(longer);
}

void log_progress(const char *format, ...) {
    if (is_muted) {
        return;
    }
    char line[PROGRESS_BYTES];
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
            rewrite_progress(line);
        } else {
            const size_t size = strlen(line);
            line[size] = '\n';
            write_line(line, size + 1);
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
