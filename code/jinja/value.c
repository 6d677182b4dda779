#include "jinja/value.h"

#include "base/size.h"

Value new_container(Machine *machine, ValueKind kind) {
    return (Value){kind, .list = TAKE(machine, List, 1)};
}

void append(Machine *machine, Value container, Value item) {
    List *list = container.list;
    spend(machine, 1);
    if (list->count == list->capacity) {
        list->capacity = max_i64(4, 2 * list->capacity);
        Value *items = TAKE(machine, Value, list->capacity);
        for (int64_t i = 0; i < list->count; i++) {
            items[i] = list->items[i];
        }
        list->items = items;
    }
    list->items[list->count++] = item;
}

static Value *find_entry(Machine *machine, Value dict, Value key) {
    for (int64_t i = 0; i < dict.list->count; i += 2) {
        if (are_equal(machine, dict.list->items[i], key)) {
            return &dict.list->items[i + 1];
        }
    }
    return NULL;
}

Value dict_get(Machine *machine, Value dict, Value key) {
    const Value *entry = find_entry(machine, dict, key);
    return entry != NULL ? *entry : ABSENT;
}

void dict_set(Machine *machine, Value dict, Value key, Value value) {
    Value *entry = find_entry(machine, dict, key);
    if (entry != NULL) {
        *entry = value;
    } else {
        append(machine, dict, key);
        append(machine, dict, value);
    }
}

Value dict_items(Machine *machine, Value dict, ValueKind kind) {
    const Value pairs = new_container(machine, kind);
    for (int64_t i = 0; i < dict.list->count; i += 2) {
        const Value pair = new_container(machine, VALUE_TUPLE);
        *pair.list = (List){&dict.list->items[i], 2, 2};
        append(machine, pairs, pair);
    }
    return pairs;
}

static Value container_of_json(Machine *machine, const json_t *json) {
    const Value container = new_container(machine, json_is_array(json) ? VALUE_LIST : VALUE_DICT);
    json_t *object = (json_t *)json; // Jansson has no constant iterator
    descend(machine);
    for (size_t i = 0; i < json_array_size(json); i++) {
        append(machine, container, value_of_json(machine, json_array_get(json, i)));
    }
    for (void *at = json_object_iter(object); at != NULL; at = json_object_iter_next(object, at)) {
        append(machine, container, string_value(string_of(json_object_iter_key(at))));
        append(machine, container, value_of_json(machine, json_object_iter_value(at)));
    }
    ascend(machine);
    return container;
}

Value value_of_json(Machine *machine, const json_t *json) {
    switch (json_typeof(json)) {
    case JSON_NULL: return NONE;
    case JSON_TRUE:
    case JSON_FALSE: return boolean(json_is_true(json));
    case JSON_INTEGER: return integer(json_integer_value(json));
    case JSON_REAL: return real(json_real_value(json));
    case JSON_STRING:
        return string_value((String){json_string_value(json), json_string_length(json)});
    default: return container_of_json(machine, json);
    }
}

void refuse_value(Machine *machine, Value value, const char *purpose) {
    static const char *const NAMES[] = {
        [VALUE_ABSENT] = "a missing argument",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_VIEW] = "a range or a view of a dict",
        [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a dict",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
    };
    if (value.kind == VALUE_UNDEFINED) {
        refuse(machine, "\"%.*s\" is undefined", SHOWN(value.string));
    }
    refuse(machine, "%s cannot be %s", NAMES[value.kind], purpose);
}

int64_t need_integer(Machine *machine, Value value) {
    if (!is_whole(value)) {
        refuse_value(machine, value, "used as an integer");
    }
    return value.integer;
}

// Whoever needs a string reads it, so that work is counted here.
String need_string(Machine *machine, Value value) {
    if (value.kind != VALUE_STRING) {
        refuse_value(machine, value, "used as a string");
    }
    spend(machine, value.string.size / 64);
    return value.string;
}

bool is_true(Value value) {
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE: return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
    case VALUE_FLOAT: return as_real(value) != 0;
    case VALUE_STRING: return value.string.size > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_VIEW:
    case VALUE_DICT: return value.list->count > 0;
    default: return true;
    }
}

// The index of the first items that differ, or else the length of the shorter list.
static int64_t first_difference(Machine *machine, const List *a, const List *b) {
    int64_t i = 0;
    descend(machine);
    while (i < a->count && i < b->count && are_equal(machine, a->items[i], b->items[i])) {
        i++;
    }
    ascend(machine);
    return i;
}

static bool dicts_are_equal(Machine *machine, Value a, Value b) {
    bool equal = a.list->count == b.list->count;
    descend(machine);
    for (int64_t i = 0; equal && i < a.list->count; i += 2) {
        equal = are_equal(machine, a.list->items[i + 1], dict_get(machine, b, a.list->items[i]));
    }
    ascend(machine);
    return equal;
}

bool are_equal(Machine *machine, Value a, Value b) {
    spend(machine, 1);
    if (is_number(a) && is_number(b)) {
        return is_whole(a) && is_whole(b) ? a.integer == b.integer : as_real(a) == as_real(b);
    }
    if (a.kind != b.kind) {
        return false;
    }
    switch (a.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE: return true;
    case VALUE_STRING:
        return a.string.size == b.string.size && string_equal(need_string(machine, a), b.string);
    case VALUE_LIST:
    case VALUE_TUPLE:
        return a.list->count == b.list->count &&
               first_difference(machine, a.list, b.list) == a.list->count;
    case VALUE_DICT: return dicts_are_equal(machine, a, b);
    case VALUE_NAMESPACE: return a.list == b.list;
    default: refuse_value(machine, a, "compared");
    }
}

bool is_less(Machine *machine, Value a, Value b) {
    spend(machine, 1);
    if (is_number(a) && is_number(b)) {
        return is_whole(a) && is_whole(b) ? a.integer < b.integer : as_real(a) < as_real(b);
    }
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        const String first = need_string(machine, a);
        const int order = memcmp(first.bytes, b.string.bytes, size_min(first.size, b.string.size));
        return order < 0 || (order == 0 && first.size < b.string.size);
    }
    if (!is_array(a) || a.kind != b.kind) {
        refuse_value(machine, a.kind == VALUE_UNDEFINED ? a : b, "put in order with this value");
    }
    const int64_t i = first_difference(machine, a.list, b.list);
    return i < b.list->count &&
           (i == a.list->count || is_less(machine, a.list->items[i], b.list->items[i]));
}

bool is_iterable(Value value) {
    return value.kind == VALUE_UNDEFINED ||
           (value.kind >= VALUE_STRING && value.kind <= VALUE_DICT);
}

const List *iterate(Machine *machine, Value value) {
    if (!is_iterable(value)) {
        refuse_value(machine, value, "iterated over");
    }
    if (is_array(value) || value.kind == VALUE_VIEW) {
        spend(machine, (size_t)value.list->count / 8);
        return value.list;
    }
    const Value items = new_container(machine, VALUE_LIST);
    if (value.kind == VALUE_GENERATOR) {
        *items.list = *value.list;
        *value.list = (List){0};
    }
    for (int64_t i = 0; value.kind == VALUE_DICT && i < value.list->count; i += 2) {
        append(machine, items, value.list->items[i]);
    }
    for (size_t end = 0; value.kind == VALUE_STRING && end < value.string.size;) {
        const size_t start = end;
        next_character(value.string, &end);
        append(machine, items, string_value(substring(value.string, start, end)));
    }
    return items.list;
}

int64_t length_of(Machine *machine, Value value) {
    if (value.kind == VALUE_STRING) {
        const String string = need_string(machine, value);
        int64_t characters = 0;
        for (size_t place = 0; place < string.size; characters++) {
            next_character(string, &place);
        }
        return characters;
    }
    if (!is_iterable(value) || value.kind == VALUE_GENERATOR) {
        refuse_value(machine, value, "measured");
    }
    return value.kind == VALUE_UNDEFINED ? 0 : value.list->count / (1 + (value.kind == VALUE_DICT));
}

// A merge sort, since a comparison may jump out, which qsort's memory would not survive.
static void sort_items(Machine *machine, Value *items, Value *spare, int64_t count, bool down) {
    if (count < 2) {
        return;
    }
    const int64_t half = count / 2;
    sort_items(machine, items, spare, half, down);
    sort_items(machine, items + half, spare, count - half, down);
    memcpy(spare, items, (size_t)half * sizeof *items);
    for (int64_t left = 0, right = half, out = 0; left < half; out++) {
        const bool takes_right =
            right < count && is_less(machine, (down ? spare[left] : items[right]).list->items[0],
                                     (down ? items[right] : spare[left]).list->items[0]);
        items[out] = takes_right ? items[right++] : spare[left++];
    }
}

void sort_pairs(Machine *machine, List *pairs, bool descending) {
    sort_items(machine, pairs->items, TAKE(machine, Value, pairs->count), pairs->count, descending);
}
