#include "cli/command.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "settings/settings.h"

#include <ctype.h>
#include <string.h>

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

// The index of the flag that `argument`, "--name" or "--name=VALUE", stands for; else -1.
static int find_flag(const Command *command, const char *argument) {
    for (int i = 0; strncmp(argument, "--", 2) == 0 && i < flag_count(command); i++) {
        const char *name = command->flags[i].name;
        if (strcspn(argument + 2, "=") == strlen(name) &&
            strncmp(argument + 2, name, strlen(name)) == 0) {
            return i;
        }
    }
    return -1;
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

// Reads the flag at argv[*next], and moves `*next` on to its value if that is a separate argument.
static Status read_flag(const Command *command, int argc, char **argv, int *next,
                        Invocation *call) {
    const int index = find_flag(command, argv[*next]);
    if (index < 0) {
        return unknown_flag(command, argv[*next]);
    }
    const Flag *flag = &command->flags[index];
    FlagValue *value = &call->flags[index];
    const char *equals = strchr(argv[*next], '=');
    if (value->given && !flag->repeats) {
        return BAD_INPUT("--%s is given twice", flag->name);
    }
    if (value->text_count == MOST_REPEATS) {
        return BAD_INPUT("--%s is given more than %d times", flag->name, MOST_REPEATS);
    }
    value->given = true;
    if (flag->kind == FLAG_SWITCH) {
        return equals == NULL ? STATUS_OK : BAD_INPUT("--%s takes no value", flag->name);
    }
    if (equals == NULL && *next + 1 == argc) {
        return BAD_INPUT("--%s needs a value: --%s %s", flag->name, flag->name, flag->placeholder);
    }
    const char *text = equals != NULL ? equals + 1 : argv[++*next];
    value->texts[value->text_count++] = text;
    return set_flag(flag, text, value);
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
    bool only_operands = false; // after "--"
    for (int next = 0; next < argc; next++) {
        const char *argument = argv[next];
        if (only_operands || argument[0] != '-' || argument[1] == '\0') {
            const bool setting =
                !only_operands && command->takes_overrides && is_override(argument);
            *(setting ? override++ : &call->operands[call->operand_count++]) = argument;
        } else if (strcmp(argument, "--") == 0) {
            only_operands = true;
        } else if (strcmp(argument, "--json") == 0) {
            call->json = true;
        } else {
            TRY(read_flag(command, argc, argv, &next, call));
        }
    }
    return check_complete(command, call);
}

void invocation_release(Invocation *call) {
    free(call->operands);
    free(call->overrides);
    json_decref(call->result);
    *call = (Invocation){0};
}

bool command_wants_help(const Command *command, int argc, char **argv) {
    for (int i = 0; i < argc && strcmp(argv[i], "--") != 0; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            return true;
        }
        const int index = find_flag(command, argv[i]);
        if (index >= 0 && command->flags[index].kind != FLAG_SWITCH &&
            strchr(argv[i], '=') == NULL) {
            i++; // its value
        }
    }
    return false;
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
