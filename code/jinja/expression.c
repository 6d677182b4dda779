// Parses expressions, with Jinja's own order of precedence.
#include "jinja/syntax.h"

Node *new_node(Parser *parser, NodeKind kind, Node *a, Node *b) {
    Node *node = TAKE(parser->machine, Node, 1);
    *node = (Node){.kind = kind, .line = parser->at->line, .a = a, .b = b};
    return node;
}

static bool sees_any(const Parser *parser, const char *words) {
    const Lexeme *at = parser->at;
    return (at->kind == LEXEME_NAME || at->kind == LEXEME_SIGN) && is_among(at->text, words);
}

static bool is_word(const Lexeme *lexeme, const char *word) {
    return (lexeme->kind == LEXEME_NAME || lexeme->kind == LEXEME_SIGN) &&
           string_is(lexeme->text, word);
}

bool sees(const Parser *parser, const char *word) {
    return is_word(parser->at, word);
}

static String take(Parser *parser) {
    const String text = parser->at->text;
    parser->at = parser->at->next;
    parser->machine->line = parser->at->line;
    return text;
}

bool accept_word(Parser *parser, const char *word) {
    const bool found = sees(parser, word);
    if (found) {
        take(parser);
    }
    return found;
}

_Noreturn static void refuse_unexpected(Parser *parser, const char *expected) {
    refuse(parser->machine, "%s is expected, and not \"%.*s\"", expected, SHOWN(parser->at->text));
}

void expect_word(Parser *parser, const char *word) {
    if (!accept_word(parser, word)) {
        refuse_unexpected(parser, word);
    }
}

String expect_name(Parser *parser) {
    if (parser->at->kind != LEXEME_NAME) {
        refuse_unexpected(parser, "a name");
    }
    return take(parser);
}

static Node *named_node(Parser *parser, NodeKind kind, Node *a, String name) {
    Node *node = new_node(parser, kind, a, NULL);
    node->name = name;
    return node;
}

static Node *constant_node(Parser *parser, Value value) {
    Node *node = new_node(parser, NODE_CONSTANT, NULL, NULL);
    node->constant = value;
    return node;
}

// Items with commas between them, and then the closing bracket.
static Node *parse_items(Parser *parser, Node *(*parse)(Parser *), const char *closer) {
    Node *first = NULL;
    for (Node **end = &first; !accept_word(parser, closer);) {
        for (*end = parse(parser); *end != NULL;) {
            end = &(*end)->next;
        }
        if (!sees(parser, closer)) {
            expect_word(parser, ",");
        }
    }
    return first;
}

static Node *parse_pair(Parser *parser) {
    Node *key = parse_expression(parser);
    expect_word(parser, ":");
    key->next = parse_expression(parser);
    return key;
}

static Node *parse_argument(Parser *parser) {
    if (sees_any(parser, "* ** ")) {
        const String stars = take(parser);
        return named_node(parser, NODE_SPREAD, parse_expression(parser), stars);
    }
    if (parser->at->kind != LEXEME_NAME || !is_word(parser->at->next, "=")) {
        return parse_expression(parser);
    }
    const String name = take(parser);
    take(parser);
    return named_node(parser, NODE_KEYWORD, parse_expression(parser), name);
}

Node *parse_tuple(Parser *parser, Node *(*parse)(Parser *)) {
    Node *first = parse(parser);
    if (!sees(parser, ",")) {
        return first;
    }
    for (Node *last = first; accept_word(parser, ",") && !sees_any(parser, ") %} }} in ");) {
        last = last->next = parse(parser);
    }
    return new_node(parser, NODE_TUPLE, first, NULL);
}

// Strings that follow each other are one.
static Node *parse_constant(Parser *parser) {
    const Value first = parser->at->constant;
    Writer joined = {.machine = parser->machine};
    do {
        put(&joined, take(parser));
    } while (first.kind == VALUE_STRING && parser->at->constant.kind == VALUE_STRING);
    return constant_node(parser,
                         first.kind == VALUE_STRING ? string_value(written(&joined)) : first);
}

static Node *parse_primary(Parser *parser) {
    if (parser->at->kind == LEXEME_CONSTANT) {
        return parse_constant(parser);
    }
    if (sees_any(parser, "true True false False none None ")) {
        const int initial = take(parser).bytes[0] | 0x20;
        return constant_node(parser, initial == 'n' ? NONE : boolean(initial == 't'));
    }
    if (parser->at->kind == LEXEME_NAME) {
        return named_node(parser, NODE_VARIABLE, NULL, take(parser));
    }
    if (accept_word(parser, "[")) {
        return new_node(parser, NODE_LIST, parse_items(parser, parse_expression, "]"), NULL);
    }
    if (accept_word(parser, "{")) {
        return new_node(parser, NODE_DICT, parse_items(parser, parse_pair, "}"), NULL);
    }
    if (!accept_word(parser, "(")) {
        refuse_unexpected(parser, "an expression");
    }
    Node *inner = sees(parser, ")") ? new_node(parser, NODE_TUPLE, NULL, NULL)
                                    : parse_tuple(parser, parse_expression);
    expect_word(parser, ")");
    return inner;
}

static Node *parse_bound(Parser *parser) {
    return sees_any(parser, ": ] ") ? constant_node(parser, NONE) : parse_expression(parser);
}

static Node *parse_subscript(Parser *parser, Node *object) {
    Node *node = new_node(parser, NODE_ITEM, object, parse_bound(parser));
    if (accept_word(parser, ":")) {
        node->kind = NODE_SLICE;
        node->c = parse_bound(parser);
        accept_word(parser, ":");
        node->d = parse_bound(parser);
    }
    expect_word(parser, "]");
    return node;
}

static Node *parse_postfixes(Parser *parser, Node *node) {
    for (;;) {
        if (accept_word(parser, ".")) {
            node = parser->at->constant.kind == VALUE_INTEGER
                       ? new_node(parser, NODE_ITEM, node, parse_constant(parser))
                       : named_node(parser, NODE_ATTRIBUTE, node, expect_name(parser));
        } else if (accept_word(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (accept_word(parser, "(")) {
            node = new_node(parser, NODE_CALL, node, parse_items(parser, parse_argument, ")"));
        } else {
            return node;
        }
    }
}

Node *parse_filter(Parser *parser, Node *input) {
    Node *node = named_node(parser, NODE_FILTER, input, expect_name(parser));
    node->b = accept_word(parser, "(") ? parse_items(parser, parse_argument, ")") : NULL;
    return node;
}

// After `is`. One argument needs no brackets.
static Node *parse_test(Parser *parser, Node *input) {
    const bool negated = accept_word(parser, "not");
    Node *node = named_node(parser, NODE_TEST, input, expect_name(parser));
    if (accept_word(parser, "(")) {
        node->b = parse_items(parser, parse_argument, ")");
    } else if (parser->at->kind == LEXEME_SIGN ? sees_any(parser, "[ { ")
                                               : !sees_any(parser, "else or and ")) {
        node->b = parse_postfixes(parser, parse_primary(parser));
    }
    return negated ? new_node(parser, NODE_NOT, node, NULL) : node;
}

static Node *operator_node(Parser *parser, String sign, Node *a, Node *b) {
    Node *node = named_node(parser, NODE_OPERATOR, a, sign);
    node->b = b;
    return node;
}

// A sign binds tighter than a filter.
static Node *parse_signed(Parser *parser) {
    descend(parser->machine);
    Node *node;
    if (sees_any(parser, "- + ")) {
        const String sign = take(parser);
        node = operator_node(parser, sign, constant_node(parser, integer(0)), parse_signed(parser));
    } else {
        node = parse_postfixes(parser, parse_primary(parser));
    }
    ascend(parser->machine);
    return node;
}

static Node *parse_filtered(Parser *parser) {
    Node *node = parse_signed(parser);
    while (sees_any(parser, "| is ")) {
        node = string_is(take(parser), "|") ? parse_filter(parser, node) : parse_test(parser, node);
    }
    return node;
}

static Node *parse_operators(Parser *parser, int level) {
    static const char *const LEVELS[] = {"+ - ", "~ ", "* / // % ", "** ", NULL};
    if (LEVELS[level] == NULL) {
        return parse_filtered(parser);
    }
    Node *node = parse_operators(parser, level + 1);
    while (sees_any(parser, LEVELS[level])) {
        const String sign = take(parser);
        node = operator_node(parser, sign, node, parse_operators(parser, level + 1));
    }
    return node;
}

// a < b < c is a < b and b < c.
static Node *parse_comparison(Parser *parser) {
    Node *left = parse_operators(parser, 0);
    Node *all = NULL;
    while (sees_any(parser, "== != < <= > >= in ") ||
           (sees(parser, "not") && is_word(parser->at->next, "in"))) {
        const bool negated = accept_word(parser, "not");
        const String word = take(parser);
        Node *right = parse_operators(parser, 0);
        Node *one = operator_node(parser, negated ? string_of("not in") : word, left, right);
        all = all != NULL ? new_node(parser, NODE_AND, all, one) : one;
        left = right;
    }
    return all != NULL ? all : left;
}

static Node *parse_negation(Parser *parser) {
    descend(parser->machine);
    Node *node = accept_word(parser, "not")
                     ? new_node(parser, NODE_NOT, parse_negation(parser), NULL)
                     : parse_comparison(parser);
    ascend(parser->machine);
    return node;
}

static Node *parse_conjunction(Parser *parser) {
    Node *node = parse_negation(parser);
    while (accept_word(parser, "and")) {
        node = new_node(parser, NODE_AND, node, parse_negation(parser));
    }
    return node;
}

Node *parse_disjunction(Parser *parser) {
    Node *node = parse_conjunction(parser);
    while (accept_word(parser, "or")) {
        node = new_node(parser, NODE_OR, node, parse_conjunction(parser));
    }
    return node;
}

Node *parse_expression(Parser *parser) {
    descend(parser->machine);
    Node *node = parse_disjunction(parser);
    while (accept_word(parser, "if")) {
        node = new_node(parser, NODE_CHOICE, node, parse_disjunction(parser));
        node->c = accept_word(parser, "else") ? parse_expression(parser) : NULL;
    }
    ascend(parser->machine);
    return node;
}
