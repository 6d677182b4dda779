// Walks a template's tree.
#include "base/memory.h"
#include "jinja/builtins.h"
#include "jinja/syntax.h"

struct Jinja {
    Machine machine; // owns the tree
    const char *source;
    const Node *body;
};

// The template, a macro, and each turn of a loop have their own variables. An `if` has none.
typedef struct Scope {
    struct Scope *outer;
    Value variables; // a dict
} Scope;

typedef struct {
    Machine machine;
    const Jinja *template;
    const json_t *variables;
    const struct tm *now;
    JinjaOutput *output;
    Writer text;
    int64_t generation_capacity;
} Renderer;

// Where statements run, and where they write.
typedef struct {
    Renderer *renderer;
    Machine *machine;
    Scope *scope;
    Writer *writer;
    Value captured; // the text of a block, for its filters
} Frame;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

static Value evaluate(const Frame *frame, const Node *node);
static Flow execute(const Frame *frame, const Node *statements);

static Frame inner_frame(const Frame *frame, Scope *outer, Writer *writer) {
    Scope *scope = TAKE(frame->machine, Scope, 1);
    *scope = (Scope){outer, new_container(frame->machine, VALUE_DICT)};
    return (Frame){frame->renderer, frame->machine, scope, writer, ABSENT};
}

static void define(const Frame *frame, String name, Value value) {
    dict_set(frame->machine, frame->scope->variables, string_value(name), value);
}

static Value look_up(const Frame *frame, String name) {
    for (const Scope *scope = frame->scope; scope != NULL; scope = scope->outer) {
        spend(frame->machine, 1);
        const Value found = dict_get(frame->machine, scope->variables, string_value(name));
        if (found.kind != VALUE_ABSENT) {
            return found;
        }
    }
    if (!is_global_function(name)) {
        return undefined(name);
    }
    Function *function = TAKE(frame->machine, Function, 1);
    function->name = name;
    return (Value){VALUE_FUNCTION, .function = function};
}

static Value evaluate_items(const Frame *frame, const Node *first, ValueKind kind) {
    const Value container = new_container(frame->machine, kind);
    for (const Node *item = first; item != NULL; item = item->next) {
        const Value value = evaluate(frame, item);
        if (kind == VALUE_DICT) {
            item = item->next;
            dict_set(frame->machine, container, value, evaluate(frame, item));
        } else {
            append(frame->machine, container, value);
        }
    }
    return container;
}

static void spread(Machine *machine, Value value, bool as_keywords, Arguments *arguments) {
    if (as_keywords && value.kind != VALUE_DICT) {
        refuse_value(machine, value, "spread with **");
    }
    const List *items = as_keywords ? value.list : iterate(machine, value);
    for (int64_t i = 0; i < items->count; i += 1 + as_keywords) {
        if (as_keywords) {
            dict_set(machine, arguments->keywords, items->items[i], items->items[i + 1]);
        } else {
            append(machine, (Value){VALUE_LIST, .list = &arguments->positional}, items->items[i]);
        }
    }
}

static Arguments evaluate_arguments(const Frame *frame, const Node *first) {
    Arguments arguments = {.keywords = new_container(frame->machine, VALUE_DICT)};
    for (const Node *node = first; node != NULL; node = node->next) {
        if (node->kind == NODE_SPREAD) {
            spread(frame->machine, evaluate(frame, node->a), node->name.size == 2, &arguments);
        } else if (node->kind == NODE_KEYWORD) {
            dict_set(frame->machine, arguments.keywords, string_value(node->name),
                     evaluate(frame, node->a));
        } else {
            append(frame->machine, (Value){VALUE_LIST, .list = &arguments.positional},
                   evaluate(frame, node));
        }
    }
    return arguments;
}

static Value call_macro(const Frame *caller, Macro macro, const Arguments *arguments) {
    Writer writer = {.machine = caller->machine};
    const Frame frame = inner_frame(caller, macro.scope, &writer);
    int64_t index = 0;
    int64_t used = 0;
    for (const Node *node = macro.definition->a; node != NULL; node = node->next, index++) {
        Value value = index < arguments->positional.count
                          ? arguments->positional.items[index]
                          : dict_get(frame.machine, arguments->keywords, string_value(node->name));
        spend(frame.machine, 1);
        used += value.kind != VALUE_ABSENT;
        if (value.kind == VALUE_ABSENT) {
            value = node->a != NULL ? evaluate(&frame, node->a) : undefined(node->name);
        }
        define(&frame, node->name, value);
    }
    if (used != arguments->positional.count + arguments->keywords.list->count / 2) {
        refuse(frame.machine, "the macro \"%.*s\" is given an argument that it does not name",
               SHOWN(macro.definition->name));
    }
    execute(&frame, macro.definition->b);
    return string_value(written(&writer));
}

// A call, a filter or a test.
static Value evaluate_call(const Frame *frame, const Node *node) {
    Machine *machine = frame->machine;
    const Value subject = node->a != NULL ? evaluate(frame, node->a) : frame->captured;
    const Arguments arguments = evaluate_arguments(frame, node->b);
    if (node->kind == NODE_FILTER) {
        return apply_filter(machine, node->name, subject, &arguments);
    }
    if (node->kind == NODE_TEST) {
        return boolean(apply_test(machine, node->name, subject, &arguments));
    }
    if (subject.kind == VALUE_MACRO) {
        return call_macro(frame, subject.macro, &arguments);
    }
    if (subject.kind != VALUE_FUNCTION) {
        refuse_value(machine, subject, "called");
    }
    return call_function(machine, subject.function, &arguments, frame->renderer->now);
}

// Of a node whose first operand is `a`.
static Value evaluate_with(const Frame *frame, const Node *node, Value a) {
    Machine *machine = frame->machine;
    switch (node->kind) {
    case NODE_ATTRIBUTE: return get_attribute(machine, a, node->name);
    case NODE_ITEM: return get_item(machine, a, evaluate(frame, node->b));
    case NODE_SLICE:
        return get_slice(machine, a, evaluate(frame, node->b), evaluate(frame, node->c),
                         evaluate(frame, node->d));
    case NODE_NOT: return boolean(!is_true(a));
    case NODE_AND: return is_true(a) ? evaluate(frame, node->b) : a;
    case NODE_OR: return is_true(a) ? a : evaluate(frame, node->b);
    default: return operate(machine, node->name, a, evaluate(frame, node->b));
    }
}

static Value evaluate(const Frame *frame, const Node *node) {
    Value value;
    descend(frame->machine);
    frame->machine->line = node->line;
    switch (node->kind) {
    case NODE_CONSTANT: value = node->constant; break;
    case NODE_VARIABLE: value = look_up(frame, node->name); break;
    case NODE_LIST: value = evaluate_items(frame, node->a, VALUE_LIST); break;
    case NODE_TUPLE: value = evaluate_items(frame, node->a, VALUE_TUPLE); break;
    case NODE_DICT: value = evaluate_items(frame, node->a, VALUE_DICT); break;
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST: value = evaluate_call(frame, node); break;
    case NODE_CHOICE:
        node = is_true(evaluate(frame, node->b)) ? node->a : node->c;
        value = node != NULL ? evaluate(frame, node) : undefined(string_of("else"));
        break;
    default: value = evaluate_with(frame, node, evaluate(frame, node->a));
    }
    ascend(frame->machine);
    return value;
}

static void assign(const Frame *frame, const Node *target, Value value) {
    Machine *machine = frame->machine;
    if (target->kind == NODE_VARIABLE) {
        define(frame, target->name, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        const Value object = evaluate(frame, target->a);
        if (object.kind != VALUE_NAMESPACE) {
            refuse_value(machine, object, "changed; only a namespace can");
        }
        dict_set(machine, object, string_value(target->name), value);
    } else {
        const List *items = iterate(machine, value);
        const Node *part = target->a;
        int64_t i = 0;
        for (; part != NULL && i < items->count; part = part->next) {
            assign(frame, part, items->items[i++]);
        }
        if (part != NULL || i < items->count) {
            refuse(machine, "the names and the values to unpack differ in number");
        }
    }
}

static const List *loop_items(const Frame *frame, const Node *loop) {
    const List *items = iterate(frame->machine, evaluate(frame, loop->b));
    if (loop->c == NULL) {
        return items;
    }
    const Value kept = new_container(frame->machine, VALUE_LIST);
    const Frame trial = inner_frame(frame, frame->scope, frame->writer);
    for (int64_t i = 0; i < items->count; i++) {
        assign(&trial, loop->a, items->items[i]);
        if (is_true(evaluate(&trial, loop->c))) {
            append(frame->machine, kept, items->items[i]);
        }
    }
    return kept.list;
}

// As in Jinja, `else` runs unless some turn got to the end of the body.
static Flow execute_loop(const Frame *frame, const Node *loop) {
    const List *items = loop_items(frame, loop);
    const Frame turn = inner_frame(frame, frame->scope, frame->writer);
    bool completed = false;
    Flow flow = FLOW_ON;
    for (int64_t i = 0; i < items->count && flow != FLOW_BREAK; i++) {
        turn.scope->variables.list->count = 0;
        assign(&turn, loop->a, items->items[i]);
        define(&turn, string_of("loop"), (Value){VALUE_LOOP, .loop = {items, i}});
        flow = execute(&turn, loop->d);
        completed |= flow == FLOW_ON;
    }
    turn.scope->variables.list->count = 0;
    return completed ? FLOW_ON : execute(&turn, loop->e);
}

static void execute_capture(const Frame *frame, const Node *node) {
    Writer writer = {.machine = frame->machine};
    Frame inner = inner_frame(frame, frame->scope, &writer);
    execute(&inner, node->c);
    inner.captured = string_value(written(&writer));
    const Value value = node->b != NULL ? evaluate(&inner, node->b) : inner.captured;
    if (node->a != NULL) {
        assign(frame, node->a, value);
    } else {
        put_value(frame->writer, value);
    }
}

static void execute_generation(const Frame *frame, const Node *node) {
    Renderer *renderer = frame->renderer;
    JinjaOutput *output = renderer->output;
    const size_t start = frame->writer->size;
    const Frame inner = inner_frame(frame, frame->scope, frame->writer);
    execute(&inner, node->a);
    if (frame->writer == &renderer->text) {
        insist(frame->machine, RESERVE(&output->generations, &renderer->generation_capacity,
                                       output->generation_count + 1));
        output->generations[output->generation_count++] = (JinjaSpan){start, frame->writer->size};
    }
}

static Flow execute_one(const Frame *frame, const Node *node) {
    switch (node->kind) {
    case NODE_PRINT: put_value(frame->writer, evaluate(frame, node->a)); break;
    case NODE_IF: return execute(frame, is_true(evaluate(frame, node->a)) ? node->b : node->c);
    case NODE_FOR: return execute_loop(frame, node);
    case NODE_SET: assign(frame, node->a, evaluate(frame, node->b)); break;
    case NODE_CAPTURE: execute_capture(frame, node); break;
    case NODE_MACRO:
        define(frame, node->name, (Value){VALUE_MACRO, .macro = {node, frame->scope}});
        break;
    case NODE_GENERATION: execute_generation(frame, node); break;
    default: return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
    return FLOW_ON;
}

static Flow execute(const Frame *frame, const Node *statements) {
    Flow flow = FLOW_ON;
    descend(frame->machine);
    for (const Node *node = statements; node != NULL && flow == FLOW_ON; node = node->next) {
        flow = execute_one(frame, node);
    }
    ascend(frame->machine);
    return flow;
}

static void render(void *context) {
    Renderer *renderer = context;
    Machine *machine = &renderer->machine;
    JinjaOutput *output = renderer->output;
    Scope scope = {NULL, value_of_json(machine, renderer->variables)};
    renderer->text.machine = machine;
    execute(&(Frame){renderer, machine, &scope, &renderer->text, ABSENT}, renderer->template->body);
    const String text = written(&renderer->text);
    insist(machine, ALLOCATE(&output->text, (int64_t)text.size + 1));
    memcpy(output->text, text.bytes, text.size);
    output->size = text.size;
}

Status jinja_render(const Jinja *template, const json_t *variables, const struct tm *now,
                    JinjaOutput *output) {
    *output = (JinjaOutput){0};
    Renderer renderer = {.machine.line = 1,
                         .template = template,
                         .variables = variables,
                         .now = now,
                         .output = output};
    const Status status = machine_run(&renderer.machine, render, &renderer);
    machine_free(&renderer.machine);
    return status;
}

void jinja_output_free(JinjaOutput *output) {
    free(output->text);
    free(output->generations);
    *output = (JinjaOutput){0};
}

static void parse(void *context) {
    Jinja *template = context;
    template->body = parse_template(&template->machine, string_of(template->source));
}

Status jinja_parse(const char *source, Jinja **template) {
    TRY(ALLOCATE(template, 1));
    (*template)->source = source;
    const Status status = machine_run(&(*template)->machine, parse, *template);
    if (status != STATUS_OK) {
        jinja_destroy(*template);
        *template = NULL;
    }
    return status;
}

void jinja_destroy(Jinja *template) {
    if (template != NULL) {
        machine_free(&template->machine);
        free(template);
    }
}
