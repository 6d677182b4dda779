// Errors. A function that can fail returns a Status and leaves one message for its thread.
#pragma once

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// The values are the program's exit statuses.
typedef enum {
    STATUS_OK = 0,
    STATUS_FAILED = 1,    // the work failed: a full disk, a lost device, divergence
    STATUS_BAD_INPUT = 2, // the user can mend it: usage, settings or files
} Status;

// Returns from the calling function if `call` fails.
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const Status try_status = (call);                                                          \
        if (try_status != STATUS_OK) {                                                             \
            return try_status;                                                                     \
        }                                                                                          \
    } while (0)

// Record a message and give the status to return: `return BAD_INPUT("%s is empty", path);`.
// Messages start in lower case, have no final stop, name the cause and say what would work.
#define FAILED(...) (error_set(__VA_ARGS__), STATUS_FAILED)
#define BAD_INPUT(...) (error_set(__VA_ARGS__), STATUS_BAD_INPUT)

void error_set(const char *format, ...) PRINTF_LIKE(1);

// Puts "context: " in front of the current message.
void error_prefix(const char *format, ...) PRINTF_LIKE(1);

// The calling thread's latest message; valid until its next failure.
const char *error_message(void);

// A copy of it, to set again after cleaning up.
typedef struct {
    char message[8192]; // room for a path of PATH_MAX and its explanation
} SavedError;

SavedError error_save(void);
