// A command describes itself once, and its parsing, its --help and the man page follow from that.
//
// To add `octet NAME`, write cli/cmd_NAME.c and define `const Command NAME_command` in it. The
// build finds the file. Every command gets --help and --json.
#pragma once

#include "base/error.h"
#include "base/parse.h"

#include <jansson.h>
#include <stdio.h>

enum { MOST_FLAGS = 16, MOST_REPEATS = 8, ANY_NUMBER = INT32_MAX };

typedef enum { FLAG_SWITCH, FLAG_TEXT, FLAG_COUNT, FLAG_NUMBER } FlagKind;

// Typed as `--name`, `--name VALUE` or `--name=VALUE`.
typedef struct {
    const char *name;        // without the dashes
    const char *placeholder; // what --help calls the value, such as "FILE"
    const char *help;
    const char *fallback; // the default, as it would be typed; NULL for none
    Range range;          // of a count or a number
    FlagKind kind;
    bool required;
    bool repeats; // may be given up to MOST_REPEATS times
} Flag;

// A flag's value, or else its fallback, or else zeros.
typedef struct {
    bool given;
    const char *text;
    int64_t count;
    double number;
    const char *texts[MOST_REPEATS]; // of each time that it was given
    int text_count;
} FlagValue;

// A parsed command line. The strings are main's own.
typedef struct {
    const char **operands;
    int64_t operand_count;
    const char **overrides;      // each "section.key=value"; NULL after the last
    FlagValue flags[MOST_FLAGS]; // in the order of Command.flags
    bool help;                   // was asked for, whatever else is wrong with the arguments
    bool json;                   // standard output is for `result` alone
    json_t *result; // an object to fill in; under --json it is printed unless empty, failure or not
} Invocation;

typedef struct {
    const char *name;
    const char *summary;     // one line, for the list of commands
    const char *usage;       // the operands, such as "MODEL" or "[CONFIG]"
    const char *description; // paragraphs for --help, each line ending in a newline
    int least_operands, most_operands;
    bool takes_overrides;
    Flag flags[MOST_FLAGS]; // up to the first without a name
    Status (*run)(Invocation *call);
} Command;

extern const Command *const commands[]; // NULL after the last
extern const Flag COMMON_FLAGS[];       // of every command; the last has no name

// Reads what follows argv[0], the command's name, once in a process. Release `call` in any case.
Status command_parse(const Command *command, int argc, char **argv, Invocation *call);
void invocation_release(Invocation *call);

void command_print_help(const Command *command, FILE *stream);

// The pieces of that help.
typedef struct {
    char text[256];
} HelpText;

HelpText command_synopsis(const Command *command); // "octet eval MODEL --data FILE [options]"
HelpText flag_spelling(const Flag *flag);          // "--data FILE"
HelpText flag_meaning(const Flag *flag);           // with its default

// Add a key to the result. A number that is not finite becomes null. result_set takes over `value`.
Status result_set(Invocation *call, const char *key, json_t *value);
Status result_count(Invocation *call, const char *key, int64_t count);
Status result_bytes(Invocation *call, const char *key, size_t bytes);
Status result_number(Invocation *call, const char *key, double number);
Status result_text(Invocation *call, const char *key, const char *text);
