#include "cli/command.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "settings/settings.h"

#include <ctype.h>
#include <getopt.h>
#include <string.h>

// What an argument turns out to be. A command's own flags are FIRST_FLAG plus their index.
enum { OPERAND = 1, NO_VALUE = ':', NEEDLESS_VALUE = '=', REFUSED = '?' };
enum { JSON_FLAG = 256, HELP_FLAG, FIRST_FLAG };

const Flag COMMON_FLAGS[] = {
    {.name = "json", .help = "print one JSON object on standard output"},
    {.name = "help", .help = "show the command's help"},
    {0},
};

static int flag_count(const Command *command) {
    int count = 0;
    while (count < MOST_FLAGS && command->flags[count].name != NULL) {
        count++;
    }
    return count;
}

static Status unknown_flag(const Command *command, const char *argument) {
    char name[64];
    const char *start = argument + strspn(argument, "-");
    snprintf(name, sizeof name, "%.*s", (int)strcspn(start, "="), start);
    Suggestion suggestion = {.typed = name};
    for (int i = 0; i < flag_count(command); i++) {
        suggestion_offer(&suggestion, command->flags[i].name);
    }
    for (const Flag *flag = COMMON_FLAGS; flag->name != NULL; flag++) {
        suggestion_offer(&suggestion, flag->name);
    }
    if (command->takes_overrides && strchr(name, '.') != NULL) {
        return BAD_INPUT("unknown option %s; a setting has no dashes: %s=VALUE", argument, name);
    }
    if (suggestion.nearest != NULL) {
        return BAD_INPUT("unknown option %s; did you mean --%s?", argument, suggestion.nearest);
    }
    return BAD_INPUT("unknown option %s; see `octet %s --help`", argument, command->name);
}

static Status set_flag(const Flag *flag, const char *text, FlagValue *value) {
    Status status = STATUS_OK;
    value->text = text;
    if (flag->kind == FLAG_COUNT) {
        status = parse_count(text, flag->range, &value->count);
    } else if (flag->kind == FLAG_NUMBER) {
        status = parse_number(text, flag->range, &value->number);
    }
    if (status != STATUS_OK) {
        error_prefix("--%s", flag->name);
    }
    return status;
}

// `text` is the flag's value, or NULL if it came with none.
static Status read_flag(const Flag *flag, const char *text, FlagValue *value) {
    if (value->given && !flag->repeats) {
        return BAD_INPUT("--%s is given twice", flag->name);
    }
    if (value->text_count == MOST_REPEATS) {
        return BAD_INPUT("--%s is given more than %d times", flag->name, MOST_REPEATS);
    }
    value->given = true;
    if (flag->kind == FLAG_SWITCH) {
        return STATUS_OK;
    }
    if (text == NULL) {
        return BAD_INPUT("--%s needs a value: --%s %s", flag->name, flag->name, flag->placeholder);
    }
    value->texts[value->text_count++] = text;
    return set_flag(flag, text, value);
}

// getopt_long, but it takes no abbreviations: a new flag would change what they mean. Gives -1 at
// the end or after "--", and leaves a flag's value, or NULL, in optarg.
static int next_argument(int argc, char **argv, const struct option *options) {
    const int place = optind;
    const int found = getopt_long(argc, argv, "-:", options, NULL);
    const int code = found == NO_VALUE || found == REFUSED ? optopt : found;
    const char *name = code >= JSON_FLAG ? options[code - JSON_FLAG].name : NULL;
    if (name == NULL) {
        return found;
    }
    if (strcspn(argv[place] + 2, "=") != strlen(name)) {
        optind = place + 1; // what follows is not its value
        return REFUSED;
    }
    return found == REFUSED ? NEEDLESS_VALUE : code;
}

// "name=value" is a setting, even a misspelt one; a file of such a name can be given as ./name.
static bool is_override(const char *argument) {
    const char *end = argument;
    while (isalnum((uint8_t)*end) || *end == '_' || *end == '.' || *end == '-') {
        end++;
    }
    return isalpha((uint8_t)argument[0]) && *end == '=';
}

static Status check_complete(const Command *command, Invocation *call) {
    if (call->operand_count < command->least_operands) {
        return BAD_INPUT("%s needs %s; see `octet %s --help`", command->name, command->usage,
                         command->name);
    }
    if (call->operand_count > command->most_operands) {
        return BAD_INPUT("unexpected argument \"%s\"; see `octet %s --help`",
                         call->operands[command->most_operands], command->name);
    }
    for (int i = 0; i < flag_count(command); i++) {
        const Flag *flag = &command->flags[i];
        if (!call->flags[i].given && flag->required) {
            return BAD_INPUT("%s needs --%s %s", command->name, flag->name, flag->placeholder);
        }
        // A flag that repeats takes settings, which would overrule those of the overrides.
        for (int j = 0; flag->repeats && j < call->flags[i].text_count; j++) {
            const char *text = call->flags[i].texts[j];
            TRY(is_override(text) ? overrides_check_agreement(text, call->overrides) : STATUS_OK);
        }
        if (!call->flags[i].given && flag->fallback != NULL) {
            TRY(set_flag(flag, flag->fallback, &call->flags[i]));
        }
    }
    return STATUS_OK;
}

Status command_parse(const Command *command, int argc, char **argv, Invocation *call) {
    *call = (Invocation){.result = json_object()};
    TRY(ALLOCATE(&call->operands, argc + 1));
    TRY(ALLOCATE(&call->overrides, argc + 1));
    const char **override = call->overrides;
    struct option options[MOST_FLAGS + 3] = {{"json", .val = JSON_FLAG},
                                             {"help", .val = HELP_FLAG}};
    for (int i = 0; i < flag_count(command); i++) {
        const Flag *flag = &command->flags[i];
        options[2 + i] =
            (struct option){flag->name, flag->kind != FLAG_SWITCH, .val = FIRST_FLAG + i};
    }
    Status status = STATUS_OK; // the first fault, after which only a wish for help counts
    const char *argument = argv[optind];
    for (int found; (found = next_argument(argc, argv, options)) != -1; argument = argv[optind]) {
        if (found == HELP_FLAG || strcmp(argument, "-h") == 0) {
            call->help = true;
        } else if (found == JSON_FLAG) {
            call->json = true;
        } else if (found == OPERAND) {
            const bool setting = command->takes_overrides && is_override(argument);
            *(setting ? override++ : &call->operands[call->operand_count++]) = argument;
        } else if (status == STATUS_OK && found >= FIRST_FLAG) {
            const int index = found - FIRST_FLAG;
            status = read_flag(&command->flags[index], optarg, &call->flags[index]);
        } else if (status == STATUS_OK && found == NEEDLESS_VALUE) {
            status = BAD_INPUT("%.*s takes no value", (int)strcspn(argument, "="), argument);
        } else if (status == STATUS_OK) {
            status = unknown_flag(command, argument);
        }
    }
    while (optind < argc) {
        call->operands[call->operand_count++] = argv[optind++];
    }
    return status == STATUS_OK ? check_complete(command, call) : status;
}

void invocation_release(Invocation *call) {
    free(call->operands);
    free(call->overrides);
    json_decref(call->result);
    *call = (Invocation){0};
}

// Adds nothing for an empty `text`. What `help` has yet to use is zeros.
static void append(HelpText *help, const char *before, const char *text, const char *after) {
    const char *const pieces[] = {before, text, after};
    for (int64_t i = 0; text != NULL && text[0] != '\0' && i < COUNT_OF(pieces); i++) {
        const size_t used = strlen(help->text);
        memcpy(help->text + used, pieces[i], strnlen(pieces[i], sizeof help->text - 1 - used));
    }
}

HelpText flag_spelling(const Flag *flag) {
    HelpText spelling = {""};
    append(&spelling, "--", flag->name, "");
    append(&spelling, " ", flag->placeholder, "");
    return spelling;
}

HelpText flag_meaning(const Flag *flag) {
    HelpText meaning = {""};
    append(&meaning, "", flag->help, "");
    append(&meaning, " (default ", flag->fallback, ")");
    return meaning;
}

HelpText command_synopsis(const Command *command) {
    HelpText synopsis = {"octet"};
    append(&synopsis, " ", command->name, "");
    append(&synopsis, " ", command->usage, "");
    for (int i = 0; i < flag_count(command); i++) {
        if (command->flags[i].required) {
            append(&synopsis, " ", flag_spelling(&command->flags[i]).text, "");
        }
    }
    append(&synopsis, " ", "[options]", command->takes_overrides ? " [section.key=value...]" : "");
    return synopsis;
}

static void print_flags(const Flag *flags, FILE *stream) {
    for (const Flag *flag = flags; flag - flags < MOST_FLAGS && flag->name != NULL; flag++) {
        fprintf(stream, "  %-20s %s\n", flag_spelling(flag).text, flag_meaning(flag).text);
    }
}

void command_print_help(const Command *command, FILE *stream) {
    fprintf(stream, "usage: %s\n\n%s\noptions:\n", command_synopsis(command).text,
            command->description);
    print_flags(command->flags, stream);
    print_flags(COMMON_FLAGS, stream);
}

Status result_set(Invocation *call, const char *key, json_t *value) {
    return json_put(call->result, key, value);
}

Status result_count(Invocation *call, const char *key, int64_t count) {
    return result_set(call, key, json_integer(count));
}

Status result_bytes(Invocation *call, const char *key, size_t bytes) {
    return result_count(call, key, bytes < INT64_MAX ? (int64_t)bytes : INT64_MAX);
}

Status result_number(Invocation *call, const char *key, double number) {
    return result_set(call, key, json_of_number(number));
}

Status result_text(Invocation *call, const char *key, const char *text) {
    return result_set(call, key, json_of_bytes(text, strlen(text)));
}
