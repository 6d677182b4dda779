// The filters of lists and dicts.
#include "jinja/builtins.h"

static const List *own_items(const Call *call) {
    return iterate(call->machine, call->self);
}

static Value copy_of(Machine *machine, const List *items, ValueKind kind) {
    const Value copy = new_container(machine, kind);
    for (int64_t i = 0; i < items->count; i++) {
        append(machine, copy, items->items[i]);
    }
    return copy;
}

// Follows a path such as "function.name". Without one, it gives the item itself.
static Value follow(Machine *machine, Value item, Value path) {
    if (path.kind != VALUE_STRING) {
        return is_given(path) ? get_item(machine, item, path) : item;
    }
    for (String rest = need_string(machine, path);;) {
        const char *dot = memchr(rest.bytes, '.', rest.size);
        const String key = substring(rest, 0, dot != NULL ? (size_t)(dot - rest.bytes) : rest.size);
        const bool is_index = key.size == 1 && key.bytes[0] >= '0' && key.bytes[0] <= '9';
        spend(machine, 1);
        item = get_item(machine, item, is_index ? integer(key.bytes[0] - '0') : string_value(key));
        if (dot == NULL) {
            return item;
        }
        rest = substring(rest, key.size + 1, rest.size);
    }
}

static Value length(const Call *call) {
    return integer(length_of(call->machine, call->self));
}

static Value with_default(const Call *call) {
    if (call->self.kind != VALUE_UNDEFINED && (is_true(call->self) || !is_true(call->with[1]))) {
        return call->self;
    }
    return call->with[0].kind != VALUE_ABSENT ? call->with[0] : string_value(string_of(""));
}

static Value to_list(const Call *call) {
    return copy_of(call->machine, own_items(call), VALUE_LIST);
}

static Value item_at_end(const Call *call) {
    const List *items = own_items(call);
    if (items->count == 0) {
        return undefined(call->name);
    }
    return items->items[string_is(call->name, "last") ? items->count - 1 : 0];
}

static Value reverse(const Call *call) {
    const bool is_text = call->self.kind == VALUE_STRING;
    Value result =
        get_slice(call->machine, is_text ? call->self : to_list(call), NONE, NONE, integer(-1));
    if (!is_text && call->self.kind != VALUE_GENERATOR) {
        result.kind = VALUE_GENERATOR;
    }
    return result;
}

static Value items_of(const Call *call) {
    if (call->self.kind == VALUE_UNDEFINED) {
        return new_container(call->machine, VALUE_GENERATOR);
    }
    if (call->self.kind != VALUE_DICT) {
        refuse_value(call->machine, call->self, "used as a dict");
    }
    return dict_items(call->machine, call->self, VALUE_GENERATOR);
}

static Value followed(const Call *call, Value path) {
    const Value items = to_list(call);
    for (int64_t i = 0; i < items.list->count; i++) {
        items.list->items[i] = follow(call->machine, items.list->items[i], path);
    }
    return items;
}

static Value join(const Call *call) {
    const String separator =
        call->with[0].kind != VALUE_ABSENT ? printed(call->machine, call->with[0]) : string_of("");
    return joined(call->machine, followed(call, call->with[1]).list, separator);
}

static Value sum(const Call *call) {
    const List *items = followed(call, call->with[0]).list;
    Value total = is_given(call->with[1]) ? call->with[1] : integer(0);
    for (int64_t i = 0; i < items->count; i++) {
        total = operate(call->machine, string_of("+"), total, items->items[i]);
    }
    return total;
}

static Value key_of(Machine *machine, Value item, Value path, Value minds_case) {
    const Value key = follow(machine, item, path);
    return is_true(minds_case) ? key : lowered(machine, key);
}

static Value sorted(Machine *machine, const List *items, Value path, Value minds_case,
                    bool descending) {
    const Value list = new_container(machine, VALUE_LIST);
    for (int64_t i = 0; i < items->count; i++) {
        // Inside a list, equal keys need not have an order: that is how Jinja compares them.
        const Value key = new_container(machine, VALUE_LIST);
        append(machine, key, key_of(machine, items->items[i], path, minds_case));
        const Value pair = new_container(machine, VALUE_TUPLE);
        append(machine, pair, key);
        append(machine, pair, items->items[i]);
        append(machine, list, pair);
    }
    sort_pairs(machine, list.list, descending);
    for (int64_t i = 0; i < items->count; i++) {
        list.list->items[i] = list.list->items[i].list->items[1];
    }
    return list;
}

static Value sort(const Call *call) {
    const Value path = call->with[2];
    if (path.kind == VALUE_STRING && memchr(path.string.bytes, ',', path.string.size) != NULL) {
        refuse(call->machine, "\"sort\" by several attributes is not supported");
    }
    return sorted(call->machine, own_items(call), path, call->with[1], is_true(call->with[0]));
}

static Value sort_dict(const Call *call) {
    const bool by_value =
        is_given(call->with[1]) && string_is(need_string(call->machine, call->with[1]), "value");
    return sorted(call->machine, items_of(call).list, integer(by_value), call->with[0],
                  is_true(call->with[2]));
}

static Value extreme(const Call *call) {
    const Value list = sorted(call->machine, own_items(call), call->with[1], call->with[0],
                              string_is(call->name, "max"));
    return get_item(call->machine, list, integer(0));
}

static Value unique(const Call *call) {
    Machine *machine = call->machine;
    const List *items = own_items(call);
    const Value seen = new_container(machine, VALUE_DICT);
    const Value result = new_container(machine, VALUE_GENERATOR);
    for (int64_t i = 0; i < items->count; i++) {
        const Value key = key_of(machine, items->items[i], call->with[1], call->with[0]);
        if (dict_get(machine, seen, key).kind == VALUE_ABSENT) {
            dict_set(machine, seen, key, NONE);
            append(machine, result, items->items[i]);
        }
    }
    return result;
}

// Takes the first positional argument; absent if there is none.
static Value shift(Arguments *arguments) {
    if (arguments->positional.count == 0) {
        return ABSENT;
    }
    arguments->positional.count--;
    return *arguments->positional.items++;
}

// These take anything false, such as `none`, for an empty list.
static const List *items_if_any(const Call *call) {
    static const List EMPTY = {0};
    return is_true(call->self) ? own_items(call) : &EMPTY;
}

static Value select_items(const Call *call) {
    Machine *machine = call->machine;
    Arguments rest = *call->arguments;
    const Value path = is_among(call->name, "selectattr rejectattr ") ? shift(&rest) : ABSENT;
    const Value test = shift(&rest);
    const List *items = items_if_any(call);
    const Value result = new_container(machine, VALUE_GENERATOR);
    for (int64_t i = 0; i < items->count; i++) {
        const Value value = follow(machine, items->items[i], path);
        spend(machine, 4);
        const bool passes = test.kind == VALUE_ABSENT
                                ? is_true(value)
                                : apply_test(machine, need_string(machine, test), value, &rest);
        if (passes == is_among(call->name, "select selectattr ")) {
            append(machine, result, items->items[i]);
        }
    }
    return result;
}

static Value map(const Call *call) {
    Machine *machine = call->machine;
    Arguments rest = *call->arguments;
    const Value filter = shift(&rest);
    const Value path = dict_get(machine, rest.keywords, string_value(string_of("attribute")));
    const Value otherwise = dict_get(machine, rest.keywords, string_value(string_of("default")));
    const Value result = copy_of(machine, items_if_any(call), VALUE_GENERATOR);
    for (int64_t i = 0; i < result.list->count; i++) {
        Value *item = &result.list->items[i];
        if (filter.kind == VALUE_ABSENT && path.kind != VALUE_ABSENT) {
            *item = follow(machine, *item, path);
            *item = item->kind == VALUE_UNDEFINED && is_given(otherwise) ? otherwise : *item;
        } else {
            *item = apply_filter(machine, need_string(machine, filter), *item, &rest);
        }
    }
    return result;
}

const Builtin LIST_FILTERS[] = {
    {"length count ", "", length},
    {"default d ", "default_value boolean ", with_default},
    {"list ", "", to_list},
    {"items ", "", items_of},
    {"join ", "d attribute ", join},
    {"first last ", "", item_at_end},
    {"select reject selectattr rejectattr ", NULL, select_items},
    {"map ", NULL, map},
    {"reverse ", "", reverse},
    {"sort ", "reverse case_sensitive attribute ", sort},
    {"dictsort ", "case_sensitive by reverse ", sort_dict},
    {"unique ", "case_sensitive attribute ", unique},
    {"min max ", "case_sensitive attribute ", extreme},
    {"sum ", "attribute start ", sum},
    {0},
};
