// Parses text and tags.
#include "jinja/syntax.h"

static Node *parse_statement(Parser *parser);

// Stops at the name of the first tag that is one of `ends`; NULL stands for the template's end.
static Node *parse_until(Parser *parser, const char *ends) {
    Node *first = NULL;
    descend(parser->machine);
    for (Node **end = &first; parser->at->kind != LEXEME_END; end = &(*end)->next) {
        if (parser->at->kind == LEXEME_TEXT) {
            *end = new_node(parser, NODE_PRINT, new_node(parser, NODE_CONSTANT, NULL, NULL), NULL);
            (*end)->a->constant = string_value(parser->at->text);
            parser->at = parser->at->next;
        } else if (accept_word(parser, "{{")) {
            *end = new_node(parser, NODE_PRINT, parse_tuple(parser, parse_expression), NULL);
            expect_word(parser, "}}");
        } else {
            expect_word(parser, "{%");
            if (ends != NULL && parser->at->kind == LEXEME_NAME &&
                is_among(parser->at->text, ends)) {
                break;
            }
            *end = parse_statement(parser);
            expect_word(parser, "%}");
        }
    }
    ascend(parser->machine);
    return first;
}

static Node *parse_block(Parser *parser, const char *ends) {
    accept_word(parser, ":");
    expect_word(parser, "%}");
    return parse_until(parser, ends);
}

// A block that `break` and `continue` cannot leave.
static Node *parse_closed_block(Parser *parser, const char *ends) {
    const int loops = parser->loops;
    parser->loops = 0;
    Node *body = parse_block(parser, ends);
    parser->loops = loops;
    return body;
}

static void parse_if(Parser *parser, Node *node) {
    for (;; node = node->c = new_node(parser, NODE_IF, NULL, NULL)) {
        node->a = parse_tuple(parser, parse_disjunction);
        node->b = parse_block(parser, "elif else endif ");
        if (!accept_word(parser, "elif")) {
            break;
        }
    }
    node->c = accept_word(parser, "else") ? parse_block(parser, "endif ") : NULL;
    expect_word(parser, "endif");
}

static Node *parse_target(Parser *parser) {
    Node *target = new_node(parser, NODE_VARIABLE, NULL, NULL);
    if (accept_word(parser, "(")) {
        descend(parser->machine);
        target = parse_tuple(parser, parse_target);
        ascend(parser->machine);
        expect_word(parser, ")");
        return target;
    }
    target->name = expect_name(parser);
    if (accept_word(parser, ".")) {
        target = new_node(parser, NODE_ATTRIBUTE, target, NULL);
        target->name = expect_name(parser);
    }
    return target;
}

static void parse_for(Parser *parser, Node *node) {
    node->a = parse_tuple(parser, parse_target);
    expect_word(parser, "in");
    node->b = parse_tuple(parser, parse_disjunction);
    node->c = accept_word(parser, "if") ? parse_expression(parser) : NULL;
    if (sees(parser, "recursive")) {
        refuse(parser->machine, "recursive loops are not supported");
    }
    parser->loops++;
    node->d = parse_block(parser, "else endfor ");
    parser->loops--;
    node->e = accept_word(parser, "else") ? parse_block(parser, "endfor ") : NULL;
    expect_word(parser, "endfor");
}

static void parse_filters(Parser *parser, Node *capture) {
    while (accept_word(parser, "|")) {
        capture->b = parse_filter(parser, capture->b);
    }
}

static void parse_set(Parser *parser, Node *node) {
    node->a = parse_tuple(parser, parse_target);
    if (accept_word(parser, "=")) {
        node->b = parse_tuple(parser, parse_expression);
        return;
    }
    node->kind = NODE_CAPTURE;
    parse_filters(parser, node);
    node->c = parse_closed_block(parser, "endset ");
    expect_word(parser, "endset");
}

static void parse_filter_block(Parser *parser, Node *node) {
    node->b = parse_filter(parser, NULL);
    parse_filters(parser, node);
    node->c = parse_closed_block(parser, "endfilter ");
    expect_word(parser, "endfilter");
}

static void parse_macro(Parser *parser, Node *node) {
    node->name = expect_name(parser);
    expect_word(parser, "(");
    for (Node **end = &node->a; !accept_word(parser, ")"); end = &(*end)->next) {
        if (node->a != NULL) {
            expect_word(parser, ",");
        }
        *end = new_node(parser, NODE_KEYWORD, NULL, NULL);
        (*end)->name = expect_name(parser);
        (*end)->a = accept_word(parser, "=") ? parse_expression(parser) : NULL;
    }
    node->b = parse_closed_block(parser, "endmacro ");
    expect_word(parser, "endmacro");
}

static void parse_generation(Parser *parser, Node *node) {
    node->a = parse_closed_block(parser, "endgeneration ");
    expect_word(parser, "endgeneration");
}

static void parse_jump(Parser *parser, Node *node) {
    if (parser->loops == 0) {
        refuse(parser->machine, "%s is outside a loop",
               node->kind == NODE_BREAK ? "break" : "continue");
    }
}

static Node *parse_statement(Parser *parser) {
    static const struct {
        const char *name;
        NodeKind kind;
        void (*parse)(Parser *parser, Node *node);
    } TAGS[] = {
        {"if", NODE_IF, parse_if},          {"for", NODE_FOR, parse_for},
        {"set", NODE_SET, parse_set},       {"filter", NODE_CAPTURE, parse_filter_block},
        {"macro", NODE_MACRO, parse_macro}, {"generation", NODE_GENERATION, parse_generation},
        {"break", NODE_BREAK, parse_jump},  {"continue", NODE_CONTINUE, parse_jump},
    };
    const String name = expect_name(parser);
    for (size_t i = 0; i < sizeof TAGS / sizeof *TAGS; i++) {
        if (string_is(name, TAGS[i].name)) {
            Node *node = new_node(parser, TAGS[i].kind, NULL, NULL);
            TAGS[i].parse(parser, node);
            return node;
        }
    }
    const bool ends_block = has_at(name, 0, string_of("end")) || is_among(name, "else elif ");
    refuse(parser->machine, "the tag \"%.*s\" is %s", SHOWN(name),
           ends_block ? "out of place" : "not supported");
}

Node *parse_template(Machine *machine, String source) {
    Parser parser = {.machine = machine, .at = lex(machine, source)};
    return parse_until(&parser, NULL);
}
