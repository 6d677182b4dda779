#include "jinja/syntax.h"

#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    Machine *machine;
    String source; // a terminator follows it
    size_t place;
    size_t counted; // lines are counted up to here
    Lexeme **end;
} Lexer;

static Lexeme *emit(Lexer *lexer, LexemeKind kind, String text) {
    Lexeme *lexeme = TAKE(lexer->machine, Lexeme, 1);
    *lexeme = (Lexeme){.kind = kind, .line = lexer->machine->line, .text = text};
    *lexer->end = lexeme;
    lexer->end = &lexeme->next;
    return lexeme;
}

static const char *here(const Lexer *lexer) {
    return lexer->source.bytes + lexer->place;
}

static void advance(Lexer *lexer, size_t bytes) {
    for (lexer->place += bytes; lexer->counted < lexer->place; lexer->counted++) {
        lexer->machine->line += lexer->source.bytes[lexer->counted] == '\n';
    }
}

static bool skip(Lexer *lexer, const char *text) {
    const bool found = has_at(lexer->source, lexer->place, string_of(text));
    advance(lexer, found ? strlen(text) : 0);
    return found;
}

static void skip_space(Lexer *lexer) {
    const String rest = substring(lexer->source, lexer->place, lexer->source.size);
    advance(lexer, rest.size - stripped(rest, NULL, SIDE_LEFT).size);
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_letter(char c) {
    return c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

// Of at most `most` digits; -1 if there are fewer than `least`.
static int64_t take_code(Lexer *lexer, int base, size_t least, size_t most) {
    const size_t found = strspn(here(lexer), base == 8 ? "01234567" : "0123456789abcdefABCDEF");
    const size_t size = found < most ? found : most;
    char digits[9] = "";
    memcpy(digits, here(lexer), size);
    advance(lexer, size);
    return size >= least ? strtoll(digits, NULL, base) : -1;
}

// After the backslash.
static void lex_escape(Lexer *lexer, Writer *writer) {
    static const char LETTERS[] = "\\'\"abfnrtv";
    const char letter = *here(lexer);
    const char *known = letter != '\0' ? strchr(LETTERS, letter) : NULL;
    int64_t code = '\\';
    if (known != NULL) {
        code = (uint8_t) "\\'\"\a\b\f\n\r\t\v"[known - LETTERS];
        advance(lexer, 1);
    } else if (letter >= '0' && letter <= '7') {
        code = take_code(lexer, 8, 1, 3);
    } else if (skip(lexer, "x")) {
        code = take_code(lexer, 16, 2, 2);
    } else if (skip(lexer, "u") || skip(lexer, "U")) {
        code = take_code(lexer, 16, letter == 'u' ? 4 : 8, letter == 'u' ? 4 : 8);
    } else if (skip(lexer, "\n")) {
        return;
    } else if (letter == 'N' || (letter & 0x80) != 0) {
        code = -1;
    }
    if (code < 0 || code > INT32_MAX || !utf8proc_codepoint_valid((int32_t)code)) {
        refuse(lexer->machine, "a string has an escape that is not supported");
    }
    put_character(writer, (int32_t)code);
}

static void lex_string(Lexer *lexer) {
    const char quote[2] = {*here(lexer)};
    Writer writer = {.machine = lexer->machine};
    for (advance(lexer, 1); !skip(lexer, quote);) {
        if (lexer->place == lexer->source.size) {
            refuse(lexer->machine, "a string is not closed");
        }
        if (skip(lexer, "\\")) {
            lex_escape(lexer, &writer);
        } else {
            put(&writer, (String){here(lexer), 1});
            advance(lexer, 1);
        }
    }
    emit(lexer, LEXEME_CONSTANT, written(&writer))->constant = string_value(written(&writer));
}

static int64_t take_digits(Lexer *lexer, Writer *digits) {
    int64_t count = 0;
    for (; is_digit(*here(lexer)); count++) {
        put(digits, (String){here(lexer), 1});
        advance(lexer, here(lexer)[1] == '_' && is_digit(here(lexer)[2]) ? 2 : 1);
    }
    return count;
}

// A float is read as digits and an exponent, because the decimal point depends on the locale.
static void lex_number(Lexer *lexer) {
    const size_t start = lexer->place;
    const bool is_index = here(lexer)[-1] == '.'; // as in messages.0.role
    Writer digits = {.machine = lexer->machine};
    take_digits(lexer, &digits);
    int64_t exponent = 0;
    if (!is_index && here(lexer)[0] == '.' && is_digit(here(lexer)[1])) {
        advance(lexer, 1);
        exponent = -take_digits(lexer, &digits);
    }
    bool is_float = exponent != 0;
    const char *mark = here(lexer);
    errno = 0;
    if ((mark[0] | 0x20) == 'e' && is_digit(mark[1 + (mark[1] == '-' || mark[1] == '+')])) {
        char *end;
        exponent += (int16_t)strtol(mark + 1, &end, 10);
        advance(lexer, (size_t)(end - mark));
        is_float = true;
    }
    put_format(&digits, "e%lld", (long long)exponent);
    put_character(&digits, 0);
    const Value number =
        is_float ? real(strtod(digits.bytes, NULL)) : integer(strtoll(digits.bytes, NULL, 10));
    const String text = substring(lexer->source, start, lexer->place);
    if (errno == ERANGE) {
        refuse(lexer->machine, "the number %.*s is out of range", SHOWN(text));
    }
    emit(lexer, LEXEME_CONSTANT, text)->constant = number;
}

// Returns by how much the brackets get deeper.
static int lex_word(Lexer *lexer) {
    const char *start = here(lexer);
    size_t size = 0;
    while (is_letter(start[size]) || is_digit(start[size])) {
        size++;
    }
    const LexemeKind kind = size > 0 ? LEXEME_NAME : LEXEME_SIGN;
    if (size == 0) {
        size = is_among((String){start, 2}, "// ** == != <= >= ") ? 2 : 1;
    }
    if (kind == LEXEME_SIGN && size == 1 && strchr("+-*/%~<>=()[]{}.,:|", *start) == NULL) {
        size_t end = lexer->place;
        next_character(lexer->source, &end);
        refuse(lexer->machine, "\"%.*s\" is unexpected", (int)(end - lexer->place), start);
    }
    emit(lexer, kind, (String){start, size});
    advance(lexer, size);
    return (strchr("([{", *start) != NULL) - (strchr(")]}", *start) != NULL);
}

// Skips the end of a tag if it is here, and the white space that goes with it.
static bool skip_closer(Lexer *lexer, const char *closer) {
    const char sign = *here(lexer);
    const bool is_print = closer[0] == '}';
    const bool has_sign = sign == '-' || (sign == '+' && !is_print);
    if (!has_at(lexer->source, lexer->place + has_sign, string_of(closer))) {
        return false;
    }
    advance(lexer, has_sign + strlen(closer));
    if (sign == '-') {
        skip_space(lexer);
    } else if (!has_sign && !is_print) {
        skip(lexer, "\n");
    }
    return true;
}

static void lex_tag(Lexer *lexer, const char *opener, const char *closer) {
    emit(lexer, LEXEME_SIGN, string_of(opener));
    int64_t brackets = 0;
    for (skip_space(lexer); brackets > 0 || !skip_closer(lexer, closer); skip_space(lexer)) {
        const char first = *here(lexer);
        if (first == '\0') {
            refuse(lexer->machine, "a %s is not closed", opener);
        } else if (first == '"' || first == '\'') {
            lex_string(lexer);
        } else if (is_digit(first)) {
            lex_number(lexer);
        } else {
            brackets += lex_word(lexer);
        }
    }
    emit(lexer, LEXEME_SIGN, string_of(closer));
}

static void skip_comment(Lexer *lexer) {
    while (!skip_closer(lexer, "#}")) {
        if (lexer->place == lexer->source.size) {
            refuse(lexer->machine, "a comment is not closed");
        }
        advance(lexer, 1);
    }
}

// The text before a tag, less the white space that the tag takes.
static String text_before(const Lexer *lexer, const char *tag) {
    const String text = {here(lexer), (size_t)(tag - here(lexer))};
    if (tag[2] == '-') {
        return stripped(text, NULL, SIDE_RIGHT);
    }
    const char *newline = memrchr(text.bytes, '\n', text.size);
    const size_t line = newline != NULL ? (size_t)(newline + 1 - text.bytes) : 0;
    const bool starts_line = newline != NULL || lexer->place == 0 || text.bytes[-1] == '\n';
    const bool is_indent = stripped(substring(text, line, text.size), NULL, SIDE_LEFT).size == 0;
    return tag[1] != '{' && tag[2] != '+' && starts_line && is_indent ? substring(text, 0, line)
                                                                      : text;
}

// Every line ends in a newline alone, and the last one in nothing.
static String with_plain_newlines(Machine *machine, String source) {
    char *bytes = TAKE(machine, char, source.size + 2);
    size_t size = 0;
    for (size_t i = 0; i < source.size; i++) {
        bytes[size++] = (char)(source.bytes[i] == '\r' ? '\n' : source.bytes[i]);
        i += has_at(source, i, string_of("\r\n"));
    }
    size -= size > 0 && bytes[size - 1] == '\n';
    bytes[size] = '\0';
    return (String){bytes, size};
}

static const char *find_tag(const char *text) {
    const char *brace = strchr(text, '{');
    while (brace != NULL && brace[1] != '{' && brace[1] != '%' && brace[1] != '#') {
        brace = strchr(brace + 1, '{');
    }
    return brace;
}

const Lexeme *lex(Machine *machine, String source) {
    Lexeme *first = NULL;
    machine->line = 1;
    Lexer lexer = {machine, with_plain_newlines(machine, source), .end = &first};
    for (const char *tag; (tag = find_tag(here(&lexer))) != NULL;) {
        emit(&lexer, LEXEME_TEXT, text_before(&lexer, tag));
        advance(&lexer, (size_t)(tag - here(&lexer)) + 2 + (tag[2] == '-' || tag[2] == '+'));
        if (tag[1] == '#') {
            skip_comment(&lexer);
        } else {
            lex_tag(&lexer, tag[1] == '{' ? "{{" : "{%", tag[1] == '{' ? "}}" : "%}");
        }
    }
    emit(&lexer, LEXEME_TEXT, string_of(here(&lexer)));
    emit(&lexer, LEXEME_END, string_of("the end"));
    return first;
}
