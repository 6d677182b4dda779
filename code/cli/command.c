#include "cli/command.h"

#include "base/json.h"
#include "base/memory.h"

#include <ctype.h>
#include <string.h>

static const Flag JSON_FLAG = {.name = "json", .help = "print one JSON object on standard output"};
static const Flag HELP_FLAG = {.name = "help", .help = "show this help"};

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
    suggestion_offer(&suggestion, JSON_FLAG.name);
    suggestion_offer(&suggestion, HELP_FLAG.name);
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
    if (value->given) {
        return BAD_INPUT("--%s is given twice", flag->name);
    }
    value->given = true;
    if (flag->kind == FLAG_SWITCH) {
        return equals == NULL ? STATUS_OK : BAD_INPUT("--%s takes no value", flag->name);
    }
    if (equals == NULL && *next + 1 == argc) {
        return BAD_INPUT("--%s needs a value: --%s %s", flag->name, flag->name, flag->placeholder);
    }
    return set_flag(flag, equals != NULL ? equals + 1 : argv[++*next], value);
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

static void print_flag(const Flag *flag, FILE *stream) {
    char spelling[64];
    snprintf(spelling, sizeof spelling, "--%s %s", flag->name,
             flag->kind == FLAG_SWITCH ? "" : flag->placeholder);
    fprintf(stream, "  %-20s %s", spelling, flag->help);
    if (flag->fallback != NULL && flag->fallback[0] != '\0') {
        fprintf(stream, " (default %s)", flag->fallback);
    }
    fputc('\n', stream);
}

void command_print_help(const Command *command, FILE *stream) {
    fprintf(stream, "usage: octet %s", command->name);
    if (command->usage != NULL && command->usage[0] != '\0') {
        fprintf(stream, " %s", command->usage);
    }
    for (int i = 0; i < flag_count(command); i++) {
        if (command->flags[i].required) {
            fprintf(stream, " --%s %s", command->flags[i].name, command->flags[i].placeholder);
        }
    }
    fprintf(stream, " [options]%s\n\n", command->takes_overrides ? " [section.key=value...]" : "");
    fprintf(stream, "%s\noptions:\n", command->description);
    for (int i = 0; i < flag_count(command); i++) {
        print_flag(&command->flags[i], stream);
    }
    print_flag(&JSON_FLAG, stream);
    print_flag(&HELP_FLAG, stream);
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
