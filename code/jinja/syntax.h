// A template as tokens, and as a tree.
#pragma once

#include "jinja/value.h"

typedef enum {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_SIGN, // an operator, a bracket, or one of {{ }} {% %}
    LEXEME_NAME,
    LEXEME_CONSTANT, // a string or a number
} LexemeKind;

typedef struct Lexeme {
    LexemeKind kind;
    int line;
    String text;
    Value constant;
    struct Lexeme *next;
} Lexeme;

// With trim_blocks and lstrip_blocks. The lexemes do not borrow from the source.
const Lexeme *lex(Machine *machine, String source);

// The comments say what a node's fields hold. [Brackets] are for a chain of nodes.
typedef enum {
    NODE_CONSTANT,  // constant
    NODE_VARIABLE,  // name
    NODE_LIST,      // [a]
    NODE_TUPLE,     // [a]
    NODE_DICT,      // [a]: keys and values in turn
    NODE_ATTRIBUTE, // a.name
    NODE_ITEM,      // a[b]
    NODE_SLICE,     // a[b:c:d]
    NODE_CALL,      // a([b])
    NODE_FILTER,    // a | name([b]); without `a`, it filters the text of a block
    NODE_TEST,      // a is name([b])
    NODE_KEYWORD,   // name=a, as an argument; a macro's parameter may have no `a`
    NODE_SPREAD,    // *a or **a, as an argument; name is the stars
    NODE_NOT,       // not a
    NODE_AND,       // a and b
    NODE_OR,        // a or b
    NODE_OPERATOR,  // a name b
    NODE_CHOICE,    // a if b else c

    NODE_PRINT,      // {{ a }}
    NODE_IF,         // if a [b] else [c]
    NODE_FOR,        // for a in b if c [d] else [e]
    NODE_SET,        // set a = b
    NODE_CAPTURE,    // set a | b [c] endset; without `a`, it is printed
    NODE_MACRO,      // macro name([a]) [b]
    NODE_GENERATION, // generation [a]
    NODE_BREAK,
    NODE_CONTINUE,
} NodeKind;

typedef struct Node {
    NodeKind kind;
    int line;
    String name;
    Value constant;
    struct Node *a, *b, *c, *d, *e;
    struct Node *next;
} Node;

typedef struct {
    Machine *machine;
    const Lexeme *at;
    int loops; // around this place
} Parser;

// expression.c. A `word` is a name or a sign.
Node *new_node(Parser *parser, NodeKind kind, Node *a, Node *b);
bool sees(const Parser *parser, const char *word);
bool accept_word(Parser *parser, const char *word);
void expect_word(Parser *parser, const char *word);
String expect_name(Parser *parser);
Node *parse_expression(Parser *parser);
Node *parse_disjunction(Parser *parser);                     // all but `a if b else c`
Node *parse_tuple(Parser *parser, Node *(*parse)(Parser *)); // or one item without a comma
Node *parse_filter(Parser *parser, Node *input);             // after the bar

// statement.c
Node *parse_template(Machine *machine, String source);
