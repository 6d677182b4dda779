#include "base/size.h"
#include "jinja/value.h"

#include <math.h>

static const char STRING_METHOD_NAMES[] =
    "capitalize casefold center count encode endswith expandtabs find format format_map index "
    "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace "
    "istitle isupper join ljust lower lstrip maketrans partition removeprefix removesuffix replace "
    "rfind rindex rjust rpartition rsplit rstrip split splitlines startswith strip swapcase title "
    "translate upper zfill ";

// transformers' sandbox makes these undefined.
static const char CHANGING_DICT_METHODS[] = "clear pop popitem setdefault update ";

static Value whole_arithmetic(Machine *machine, String sign, int64_t a, int64_t b) {
    int64_t result = 1;
    bool overflows = false;
    if (string_is(sign, "+")) {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (string_is(sign, "-")) {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (string_is(sign, "*")) {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else if (string_is(sign, "**")) {
        for (int64_t i = 0; i < b && !overflows; i++) {
            spend(machine, 1);
            overflows = __builtin_mul_overflow(result, a, &result);
        }
    } else if (a == INT64_MIN && b == -1) {
        overflows = true;
    } else { // Python rounds a quotient down
        const bool borrows = a % b != 0 && (a < 0) != (b < 0);
        result = string_is(sign, "%") ? a % b + borrows * b : a / b - borrows;
    }
    if (overflows) {
        refuse(machine, "integers of over 64 bits are not supported");
    }
    return integer(result);
}

static Value arithmetic(Machine *machine, String sign, Value a, Value b) {
    const double x = as_real(a);
    const double y = as_real(b);
    if (y == 0 && is_among(sign, "/ // % ")) {
        refuse(machine, "it divides by zero");
    }
    if (is_whole(a) && is_whole(b) && !string_is(sign, "/") && !(string_is(sign, "**") && y < 0)) {
        return whole_arithmetic(machine, sign, a.integer, b.integer);
    }
    if (string_is(sign, "**") && x > 0) {
        return real(pow(x, y));
    }
    switch (sign.size == 1 ? sign.bytes[0] : 0) {
    case '+': return real(x + y);
    case '-': return real(x - y);
    case '*': return real(x * y);
    case '/': return real(x / y);
    default: refuse(machine, "the operator %.*s is supported only for integers", SHOWN(sign));
    }
}

static Value concatenate(Machine *machine, String a, String b) {
    Writer writer = {machine, TAKE(machine, char, a.size + b.size), .capacity = a.size + b.size};
    put(&writer, a);
    put(&writer, b);
    return string_value(written(&writer));
}

static void extend(Machine *machine, Value list, Value more) {
    for (int64_t i = 0; i < more.list->count; i++) {
        append(machine, list, more.list->items[i]);
    }
}

static Value add(Machine *machine, Value a, Value b) {
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        const bool is_markup = a.is_markup || b.is_markup;
        Value sum = concatenate(machine, (is_markup ? escaped(machine, a) : a).string,
                                (is_markup ? escaped(machine, b) : b).string);
        sum.is_markup = is_markup;
        return sum;
    }
    if (!is_array(a) || a.kind != b.kind) {
        refuse_value(machine, a.kind == VALUE_STRING || is_array(a) ? b : a, "added here");
    }
    const Value sum = new_container(machine, a.kind);
    extend(machine, sum, a);
    extend(machine, sum, b);
    return sum;
}

static Value repeat(Machine *machine, Value value, int64_t times) {
    if (value.kind != VALUE_STRING && !is_array(value)) {
        refuse_value(machine, value, "multiplied");
    }
    Value result = is_array(value) ? new_container(machine, value.kind) : value;
    Writer writer = {.machine = machine};
    spend(machine, (size_t)max_i64(times, 0));
    for (int64_t i = 0; i < times; i++) {
        if (is_array(value)) {
            extend(machine, result, value);
        } else {
            put(&writer, value.string);
        }
    }
    if (!is_array(value)) {
        result.string = written(&writer);
    }
    return result;
}

static bool contains(Machine *machine, Value container, Value item) {
    if (container.kind == VALUE_STRING) {
        const String whole = need_string(machine, container);
        const String part = need_string(machine, item);
        return memmem(whole.bytes, whole.size, part.bytes, part.size) != NULL;
    }
    if (container.kind == VALUE_DICT) {
        return dict_get(machine, container, item).kind != VALUE_ABSENT;
    }
    const List *items = iterate(machine, container);
    for (int64_t i = 0; i < items->count; i++) {
        if (are_equal(machine, items->items[i], item)) {
            return true;
        }
    }
    return false;
}

Value operate(Machine *machine, String sign, Value a, Value b) {
    if (is_among(sign, "== != ")) {
        return boolean(are_equal(machine, a, b) == (sign.bytes[0] == '='));
    }
    if (sign.bytes[0] == '<' || sign.bytes[0] == '>') {
        const bool strictly =
            sign.bytes[0] == '<' ? is_less(machine, a, b) : is_less(machine, b, a);
        return boolean(strictly || (sign.size == 2 && are_equal(machine, a, b)));
    }
    if (string_is(sign, "in") || string_is(sign, "not in")) {
        return boolean(contains(machine, b, a) == string_is(sign, "in"));
    }
    if (string_is(sign, "~")) {
        return concatenate(machine, printed(machine, a), printed(machine, b));
    }
    if (is_number(a) && is_number(b)) {
        return arithmetic(machine, sign, a, b);
    }
    if (string_is(sign, "+")) {
        return add(machine, a, b);
    }
    if (string_is(sign, "*")) {
        return is_whole(a) ? repeat(machine, b, a.integer)
                           : repeat(machine, a, need_integer(machine, b));
    }
    if (string_is(sign, "%") && a.kind == VALUE_STRING) {
        refuse(machine, "formatting a string with %% is not supported");
    }
    refuse_value(machine, is_number(a) ? b : a, "used as a number");
}

static Value loop_attribute(Loop loop, String name) {
    const int64_t index = loop.index;
    const int64_t count = loop.items->count;
    const struct {
        const char *name;
        Value value;
    } attributes[] = {
        {"index", integer(index + 1)},
        {"index0", integer(index)},
        {"revindex", integer(count - index)},
        {"revindex0", integer(count - index - 1)},
        {"first", boolean(index == 0)},
        {"last", boolean(index == count - 1)},
        {"length", integer(count)},
        {"depth", integer(1)},
        {"depth0", integer(0)},
        {"previtem", index > 0 ? loop.items->items[index - 1] : ABSENT},
        {"nextitem", index + 1 < count ? loop.items->items[index + 1] : ABSENT},
    };
    for (int64_t i = 0; i < COUNT_OF(attributes); i++) {
        if (string_is(name, attributes[i].name)) {
            return attributes[i].value;
        }
    }
    return ABSENT;
}

static bool has_method(Value object, String name) {
    switch (object.kind) {
    case VALUE_STRING: return is_among(name, STRING_METHOD_NAMES);
    case VALUE_LIST: return is_among(name, "copy count index ");
    case VALUE_TUPLE: return is_among(name, "count index ");
    case VALUE_DICT: return is_among(name, "copy fromkeys get items keys values ");
    case VALUE_LOOP: return is_among(name, "changed cycle ");
    default: return false;
    }
}

Value get_attribute(Machine *machine, Value object, String name) {
    Value found = ABSENT;
    if (object.kind == VALUE_UNDEFINED) {
        refuse_value(machine, object, "");
    }
    if (has_method(object, name)) {
        Function *method = TAKE(machine, Function, 1);
        *method = (Function){name, object};
        return (Value){VALUE_FUNCTION, .function = method};
    }
    if (object.kind == VALUE_LOOP) {
        found = loop_attribute(object.loop, name);
    } else if (object.kind == VALUE_NAMESPACE ||
               (object.kind == VALUE_DICT && !is_among(name, CHANGING_DICT_METHODS))) {
        found = dict_get(machine, object, string_value(name));
    }
    return found.kind != VALUE_ABSENT ? found : undefined(name);
}

static Value slice_string(Machine *machine, String string, int64_t start, int64_t count) {
    size_t first = 0;
    for (int64_t i = 0; i < start; i++) {
        next_character(string, &first);
    }
    size_t end = first;
    for (int64_t i = 0; i < count && end < string.size; i++) {
        next_character(string, &end);
    }
    spend(machine, end / 16);
    return string_value(substring(string, size_min(first, end), end));
}

Value get_item(Machine *machine, Value object, Value key) {
    if (object.kind == VALUE_UNDEFINED) {
        refuse_value(machine, object, "");
    }
    if (object.kind == VALUE_VIEW) {
        refuse_value(machine, object, "indexed without `list`");
    }
    const Value entry = object.kind == VALUE_DICT ? dict_get(machine, object, key) : ABSENT;
    if (entry.kind != VALUE_ABSENT) {
        return entry;
    }
    if (key.kind == VALUE_STRING) {
        return get_attribute(machine, object, key.string);
    }
    if (is_whole(key) && (is_array(object) || object.kind == VALUE_STRING)) {
        const int64_t count = length_of(machine, object);
        const int64_t index = key.integer < 0 ? key.integer + count : key.integer;
        if (index >= 0 && index < count) {
            return is_array(object) ? object.list->items[index]
                                    : slice_string(machine, object.string, index, 1);
        }
    }
    return undefined(string_of("an item"));
}

static int64_t slice_bound(Machine *machine, Value bound, int64_t count, int64_t step,
                           int64_t otherwise) {
    if (!is_given(bound)) {
        return otherwise;
    }
    const int64_t index = need_integer(machine, bound);
    const int64_t least = step < 0 ? -1 : 0;
    return max_i64(least, min_i64(index < 0 ? index + count : index, count + least));
}

Value get_slice(Machine *machine, Value object, Value start, Value stop, Value step) {
    if (!is_array(object) && object.kind != VALUE_STRING) {
        refuse_value(machine, object, "sliced");
    }
    const int64_t count = length_of(machine, object);
    const int64_t stride =
        is_given(step) ? max_i64(-count - 1, min_i64(need_integer(machine, step), count + 1)) : 1;
    if (stride == 0) {
        refuse(machine, "the step of a slice is zero");
    }
    const int64_t first = slice_bound(machine, start, count, stride, stride > 0 ? 0 : count - 1);
    const int64_t end = slice_bound(machine, stop, count, stride, stride > 0 ? count : -1);
    if (object.kind == VALUE_STRING && stride == 1) {
        return slice_string(machine, object.string, first, end - first);
    }
    const List *items = iterate(machine, object);
    const Value list = new_container(machine, object.kind);
    Writer writer = {.machine = machine};
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) {
        if (is_array(object)) {
            append(machine, list, items->items[i]);
        } else {
            put(&writer, items->items[i].string);
        }
    }
    return is_array(object) ? list : string_value(written(&writer));
}
