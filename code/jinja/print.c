// Values as text, letter for letter as Python's str(), repr() and json.dumps() write them.
#include "jinja/value.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

// The fewest digits that read back as the same number. They are picked out of printf's text, whose
// decimal point depends on the locale.
static void put_float(Writer *writer, double number) {
    if (!isfinite(number)) {
        refuse(writer->machine, "printing NaN or infinity is not supported");
    }
    char text[40];
    int precision = 0;
    do {
        snprintf(text, sizeof text, "%.*e", precision++, fabs(number));
        spend(writer->machine, 16);
    } while (precision < 17 && strtod(text, NULL) != fabs(number));
    const char *mark = strchr(text, 'e');
    const int exponent = (int)strtol(mark + 1, NULL, 10);
    const bool is_plain = exponent >= -4 && exponent < 16;
    const int point = is_plain ? exponent + 1 : 1; // digits before it
    const int end = is_plain && precision <= point ? point + 1 : precision;
    put_text(writer, signbit(number) ? "-" : "");
    for (int i = point > 0 ? 0 : point - 1; i < end; i++) {
        const char *digit = i < 0 || i >= precision ? "0" : (i == 0 ? text : mark - precision + i);
        put_text(writer, i == point ? "." : "");
        put(writer, (String){digit, 1});
    }
    put_text(writer, is_plain ? "" : mark);
}

static bool is_printable(int32_t character) {
    const utf8proc_category_t category = utf8proc_category(character);
    return character == ' ' ||
           (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

// Writes a backslash and a letter if the character is one of `plain`.
static bool put_short_escape(Writer *writer, int32_t character, const char *plain,
                             const char *letters) {
    const char *found = character > 0 && character < 0x80 ? strchr(plain, character) : NULL;
    if (found != NULL) {
        put(writer, (String){(const char[]){'\\', letters[found - plain]}, 2});
    }
    return found != NULL;
}

static void put_quoted(Writer *writer, String string) {
    const bool doubles = memchr(string.bytes, '\'', string.size) != NULL &&
                         memchr(string.bytes, '"', string.size) == NULL;
    put_text(writer, doubles ? "\"" : "'");
    for (size_t place = 0; place < string.size;) {
        const int32_t c = next_character(string, &place);
        if (put_short_escape(writer, c, doubles ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'")) {
            continue;
        }
        if (is_printable(c)) {
            put_character(writer, c);
        } else if (c <= 0xff) {
            put_format(writer, "\\x%02x", (unsigned)c);
        } else {
            put_format(writer, c <= 0xffff ? "\\u%04x" : "\\U%08x", (unsigned)c);
        }
    }
    put_text(writer, doubles ? "\"" : "'");
}

static void put_element(Writer *writer, Value value) {
    if (value.kind == VALUE_STRING && !value.is_markup) {
        put_quoted(writer, need_string(writer->machine, value));
    } else if (value.kind == VALUE_STRING || value.kind == VALUE_UNDEFINED) {
        refuse_value(writer->machine, value, "printed inside a list once it is marked safe");
    } else {
        put_value(writer, value);
    }
}

static void put_container(Writer *writer, Value value, const char *brackets) {
    put(writer, (String){brackets, 1});
    for (int64_t i = 0; i < value.list->count; i++) {
        if (i > 0) {
            put_text(writer, value.kind == VALUE_DICT && i % 2 == 1 ? ": " : ", ");
        }
        put_element(writer, value.list->items[i]);
    }
    put_text(writer, value.kind == VALUE_TUPLE && value.list->count == 1 ? "," : "");
    put_text(writer, brackets + 1);
}

void put_value(Writer *writer, Value value) {
    descend(writer->machine);
    switch (value.kind) {
    case VALUE_UNDEFINED: break;
    case VALUE_NONE: put_text(writer, "None"); break;
    case VALUE_BOOLEAN: put_text(writer, value.integer != 0 ? "True" : "False"); break;
    case VALUE_INTEGER: put_format(writer, "%" PRId64, value.integer); break;
    case VALUE_FLOAT: put_float(writer, value.real); break;
    case VALUE_STRING: put(writer, value.string); break;
    case VALUE_LIST: put_container(writer, value, "[]"); break;
    case VALUE_TUPLE: put_container(writer, value, "()"); break;
    case VALUE_DICT: put_container(writer, value, "{}"); break;
    default: refuse_value(writer->machine, value, "printed");
    }
    ascend(writer->machine);
}

String printed(Machine *machine, Value value) {
    if (value.kind == VALUE_STRING) {
        return need_string(machine, value);
    }
    Writer writer = {.machine = machine};
    put_value(&writer, value);
    return written(&writer);
}

Value escaped(Machine *machine, Value value) {
    if (value.is_markup) {
        return value;
    }
    const String string = printed(machine, value);
    Writer writer = {.machine = machine};
    for (size_t i = 0; i < string.size; i++) {
        switch (string.bytes[i]) {
        case '&': put_text(&writer, "&amp;"); break;
        case '<': put_text(&writer, "&lt;"); break;
        case '>': put_text(&writer, "&gt;"); break;
        case '"': put_text(&writer, "&#34;"); break;
        case '\'': put_text(&writer, "&#39;"); break;
        default: put(&writer, substring(string, i, i + 1));
        }
    }
    return (Value){VALUE_STRING, .is_markup = true, .string = written(&writer)};
}

static void put_json_string(Writer *writer, String string, bool is_ascii) {
    put_text(writer, "\"");
    for (size_t place = 0; place < string.size;) {
        const int32_t c = next_character(string, &place);
        if (put_short_escape(writer, c, "\\\"\n\r\t\b\f", "\\\"nrtbf")) {
            continue;
        }
        if (c >= ' ' && (c < 0x7f || !is_ascii)) {
            put_character(writer, c);
        } else if (c <= 0xffff) {
            put_format(writer, "\\u%04x", (unsigned)c);
        } else {
            put_format(writer, "\\u%04x\\u%04x", 0xd7c0 + ((unsigned)c >> 10),
                       0xdc00 + ((unsigned)c & 0x3ff));
        }
    }
    put_text(writer, "\"");
}

static void break_line(Writer *writer, const JsonStyle *style, int level) {
    put_text(writer, style->indent != NULL ? "\n" : "");
    for (int i = 0; style->indent != NULL && i < level; i++) {
        spend(writer->machine, 1);
        put(writer, *style->indent);
    }
}

static void put_json_at(Writer *writer, Value value, const JsonStyle *style, int level);

static void put_json_member(Writer *writer, const List *pair, const JsonStyle *style, int level) {
    const char *quote = pair->items[0].kind == VALUE_STRING ? "" : "\"";
    if (pair->items[0].kind > VALUE_STRING) {
        refuse_value(writer->machine, pair->items[0], "a key in JSON");
    }
    put_text(writer, quote);
    put_json_at(writer, pair->items[0], style, level);
    put_text(writer, quote);
    put(writer, style->key_separator);
    put_json_at(writer, pair->items[1], style, level);
}

static void put_json_container(Writer *writer, Value value, const JsonStyle *style, int level) {
    const bool is_dict = value.kind == VALUE_DICT;
    List *items = is_dict ? dict_items(writer->machine, value, VALUE_LIST).list : value.list;
    if (is_dict && style->sorts_keys) {
        sort_pairs(writer->machine, items, false);
    }
    put_text(writer, is_dict ? "{" : "[");
    for (int64_t i = 0; i < items->count; i++) {
        put(writer, i > 0 ? style->item_separator : string_of(""));
        break_line(writer, style, level + 1);
        if (is_dict) {
            put_json_member(writer, items->items[i].list, style, level + 1);
        } else {
            put_json_at(writer, items->items[i], style, level + 1);
        }
    }
    if (items->count > 0) {
        break_line(writer, style, level);
    }
    put_text(writer, is_dict ? "}" : "]");
}

static void put_json_at(Writer *writer, Value value, const JsonStyle *style, int level) {
    Machine *machine = writer->machine;
    descend(machine);
    switch (value.kind) {
    case VALUE_NONE: put_text(writer, "null"); break;
    case VALUE_BOOLEAN: put_text(writer, value.integer != 0 ? "true" : "false"); break;
    case VALUE_INTEGER:
    case VALUE_FLOAT: put_value(writer, value); break;
    case VALUE_STRING: put_json_string(writer, need_string(machine, value), style->is_ascii); break;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT: put_json_container(writer, value, style, level); break;
    default: refuse_value(machine, value, "written as JSON");
    }
    ascend(machine);
}

void put_json(Writer *writer, Value value, const JsonStyle *style) {
    put_json_at(writer, value, style, 0);
}
