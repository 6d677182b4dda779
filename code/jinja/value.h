// A template's values, which behave as Python's do.
#pragma once

#include "jinja/machine.h"

typedef enum {
    VALUE_ABSENT, // an argument that was not given, or a key that was not found
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_VIEW,      // a range, or a dict's keys, values or items
    VALUE_GENERATOR, // what `map` or `select` gives: always true, and read only once
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
} ValueKind;

typedef struct List List;
typedef struct Value Value;

typedef struct {
    const List *items;
    int64_t index;
} Loop;

typedef struct {
    const struct Node *definition;
    struct Scope *scope;
} Macro;

struct Value {
    ValueKind kind;
    bool is_markup; // a string that `safe` has marked, which escapes what is added to it
    union {
        int64_t integer; // or a boolean
        double real;
        String string; // or the name of what is undefined
        List *list;    // of a dict or a namespace: keys and values in turn
        Loop loop;
        Macro macro;
        const struct Function *function;
    };
};

struct List {
    Value *items;
    int64_t count, capacity;
};

// A global function, or a method with its object.
typedef struct Function {
    String name;
    Value self; // absent for a global one
} Function;

#define ABSENT ((Value){.kind = VALUE_ABSENT})
#define NONE ((Value){.kind = VALUE_NONE})

static inline Value undefined(String name) {
    return (Value){VALUE_UNDEFINED, .string = name};
}

static inline Value boolean(bool truth) {
    return (Value){VALUE_BOOLEAN, .integer = truth};
}

static inline Value integer(int64_t number) {
    return (Value){VALUE_INTEGER, .integer = number};
}

static inline Value real(double number) {
    return (Value){VALUE_FLOAT, .real = number};
}

static inline Value string_value(String string) {
    return (Value){VALUE_STRING, .string = string};
}

static inline bool is_whole(Value value) {
    return value.kind == VALUE_INTEGER || value.kind == VALUE_BOOLEAN;
}

static inline bool is_number(Value value) {
    return is_whole(value) || value.kind == VALUE_FLOAT;
}

static inline double as_real(Value number) {
    return is_whole(number) ? (double)number.integer : number.real;
}

static inline bool is_array(Value value) {
    return value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

// Whether an optional argument was given, and is not `none`.
static inline bool is_given(Value value) {
    return value.kind != VALUE_ABSENT && value.kind != VALUE_NONE;
}

Value new_container(Machine *machine, ValueKind kind);
void append(Machine *machine, Value container, Value item);
Value dict_get(Machine *machine, Value dict, Value key); // or absent
void dict_set(Machine *machine, Value dict, Value key, Value value);
Value dict_items(Machine *machine, Value dict, ValueKind kind); // of (key, value) tuples

Value value_of_json(Machine *machine, const json_t *json); // borrows its strings

// Refuses a value that is undefined, or of a kind that is no good for `purpose`.
_Noreturn void refuse_value(Machine *machine, Value value, const char *purpose);
int64_t need_integer(Machine *machine, Value value);
String need_string(Machine *machine, Value value);

bool is_true(Value value);
bool are_equal(Machine *machine, Value a, Value b);
bool is_less(Machine *machine, Value a, Value b);
bool is_iterable(Value value);
const List *iterate(Machine *machine, Value value);
int64_t length_of(Machine *machine, Value value);

// operators.c. `sign` is one of + - * / // % ** ~, or a comparison, `in` or `not in`.
Value operate(Machine *machine, String sign, Value a, Value b);
Value get_attribute(Machine *machine, Value object, String name); // object.name
Value get_item(Machine *machine, Value object, Value key);        // object[key]
Value get_slice(Machine *machine, Value object, Value start, Value stop, Value step);

// print.c
void put_value(Writer *writer, Value value); // Python's str()
String printed(Machine *machine, Value value);
Value escaped(Machine *machine, Value value); // as HTML, unless it is markup

typedef struct {
    const String *indent; // NULL for one line
    String item_separator, key_separator;
    bool is_ascii, sorts_keys;
} JsonStyle;

void put_json(Writer *writer, Value value, const JsonStyle *style);

// Sorts tuples by their first items, keeping the order of equal ones.
void sort_pairs(Machine *machine, List *pairs, bool descending);
