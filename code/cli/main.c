// Finds the command, runs it, and turns its outcome into a message and an exit status.

#include "base/interrupt.h"
#include "base/log.h"
#include "cli/command.h"
#include "train/config.h"

#include <errno.h>
#include <string.h>

enum { EXIT_BY_SIGNAL = 128 }; // plus the signal's number, as shells have it

static void print_overview(FILE *stream) {
    fputs("octet trains transformer language models in 8-bit arithmetic.\n\n"
          "usage: octet COMMAND [arguments]\n\ncommands:\n",
          stream);
    for (const Command *const *command = commands; *command != NULL; command++) {
        fprintf(stream, "  %-11s %s\n", (*command)->name, (*command)->summary);
    }
    fputs("\n`octet COMMAND --help` explains a command, and `octet help settings` a config file.\n"
          "`octet --version` gives the version.\n",
          stream);
}

// A config file that holds every default.
static Status print_settings(void) {
    Settings settings;
    Status status = settings_load(NULL, NULL, &settings);
    if (status == STATUS_OK) {
        status = config_print(&settings, true, stdout);
    }
    settings_destroy(&settings);
    return status;
}

static Status find_command(const char *name, const Command **found) {
    Suggestion suggestion = {.typed = name};
    for (const Command *const *command = commands; *command != NULL; command++) {
        if (strcmp((*command)->name, name) == 0) {
            *found = *command;
            return STATUS_OK;
        }
        suggestion_offer(&suggestion, (*command)->name);
    }
    if (suggestion.nearest != NULL) {
        return BAD_INPUT("unknown command \"%s\"; did you mean \"%s\"?", name, suggestion.nearest);
    }
    return BAD_INPUT("unknown command \"%s\"; see `octet --help`", name);
}

static Status run_command(const Command *command, int argc, char **argv) {
    Invocation call;
    Status status = command_parse(command, argc, argv, &call);
    if (status == STATUS_OK) {
        status = command->run(&call);
    }
    if (call.json && json_object_size(call.result) > 0) {
        json_dumpf(call.result, stdout, JSON_REAL_PRECISION(10));
        putchar('\n');
    }
    invocation_release(&call);
    return status;
}

static Status dispatch(int argc, char **argv) {
    if (argc == 0) {
        print_overview(stderr);
        return BAD_INPUT("name a command");
    }
    if (strcmp(argv[0], "--version") == 0) {
        puts("octet " OCTET_VERSION);
        return STATUS_OK;
    }
    const bool help = strcmp(argv[0], "--help") == 0 || strcmp(argv[0], "-h") == 0 ||
                      strcmp(argv[0], "help") == 0;
    if (help && argc == 1) {
        print_overview(stdout);
        return STATUS_OK;
    }
    if (help && strcmp(argv[1], "settings") == 0) {
        return print_settings();
    }
    const Command *command;
    TRY(find_command(argv[help ? 1 : 0], &command));
    if (help || command_wants_help(command, argc - 1, argv + 1)) {
        command_print_help(command, stdout);
        return STATUS_OK;
    }
    return run_command(command, argc - 1, argv + 1);
}

int main(int argc, char **argv) {
    Status status = dispatch(argc - 1, argv + 1);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == STATUS_OK) {
        status = FAILED("cannot write to standard output: %s", strerror(errno));
    }
    log_progress_end();
    if (status != STATUS_OK) {
        log_line("octet: %s", error_message());
        return (int)status;
    }
    return interrupt_signal() != 0 ? EXIT_BY_SIGNAL + interrupt_signal() : 0;
}
