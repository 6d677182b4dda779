#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGE_BYTES = sizeof(SavedError) };

static _Thread_local char message[MESSAGE_BYTES];

// Formats beside the message, because an argument may be the message itself.
__attribute__((format(printf, 1, 0))) static void compose(const char *format, va_list arguments,
                                                          const char *cause) {
    char text[MESSAGE_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    if (cause != NULL) {
        const size_t used = strlen(text);
        const int room = (int)(sizeof text - used);
        snprintf(text + used, (size_t)room, ": %.*s", room, cause);
    }
    memcpy(message, text, strlen(text) + 1);
}

void error_set(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, NULL);
    va_end(arguments);
}

void error_prefix(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, message);
    va_end(arguments);
}

const char *error_message(void) {
    return message;
}

SavedError error_save(void) {
    SavedError saved;
    memcpy(saved.message, message, sizeof message);
    return saved;
}
