// A mutator for inputs whose parts are JSON. Nearly every change of bytes would end in Jansson's
// first syntax error, so most changes are made to the tree.

#include "base/size.h"
#include "fuzz/fuzz.h"

#include <jansson.h>
#include <stdlib.h>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most_size);

static unsigned random_state;

static size_t below(size_t count) {
    return (size_t)rand_r(&random_state) % count;
}

static json_t *edge_value(void) {
    static const char *const OTHERS[] = {"null", "true", "false",  "[]",    "{}",
                                         "\"\"", "0.5",  "-1e300", "1e300", "1e-300"};
    if (below(2) == 0) {
        return json_loads(OTHERS[below(COUNT_OF(OTHERS))], JSON_DECODE_ANY, NULL);
    }
    const uint64_t near_power = ((uint64_t)1 << below(below(2) == 0 ? 10 : 64)) + below(3) - 1;
    return json_integer((json_int_t)(below(8) == 0 ? -near_power : near_power));
}

// NULL if the result is not UTF-8.
static json_t *mutated_string(const char *string) {
    char bytes[1024];
    const size_t size = strnlen(string, sizeof bytes - 1);
    memcpy(bytes, string, size);
    return json_stringn(bytes, LLVMFuzzerMutate((uint8_t *)bytes, size, sizeof bytes));
}

typedef struct {
    json_t *parent;  // NULL for the root
    const char *key; // or NULL for...
    size_t index;    // ...a place in an array
    json_t *value;
} Place;

static Place random_place(json_t *root) {
    Place place = {.value = root};
    for (;;) {
        json_t *parent = place.value;
        const size_t count = json_array_size(parent) + json_object_size(parent);
        if (count == 0 || (parent != root && below(4) == 0)) {
            return place;
        }
        place = (Place){.parent = parent, .index = below(count)};
        void *member = json_object_iter(parent);
        for (size_t i = 0; member != NULL && i < place.index; i++) {
            member = json_object_iter_next(parent, member);
        }
        place.key = json_object_iter_key(member);
        place.value =
            member != NULL ? json_object_iter_value(member) : json_array_get(parent, place.index);
    }
}

static json_t *replacement(json_t *root, const json_t *value) {
    if (json_is_string(value) && below(4) > 0) {
        return mutated_string(json_string_value(value));
    }
    return below(3) > 0 ? edge_value() : json_deep_copy(random_place(root).value);
}

// Removes a value, repeats it or replaces it. Jansson ignores a NULL parent, key or value.
static void mutate_tree(json_t *root) {
    const Place place = random_place(root);
    const size_t action = below(8);
    if (place.key == NULL) {
        if (action == 0) {
            json_array_remove(place.parent, place.index);
        } else if (action == 1) {
            json_array_append_new(place.parent, json_deep_copy(place.value));
        } else {
            json_array_set_new(place.parent, place.index, replacement(root, place.value));
        }
    } else if (action == 0) {
        json_object_del(place.parent, place.key);
    } else if (action == 1) {
        json_t *key = mutated_string(place.key);
        json_object_set_new(place.parent, json_string_value(key), json_deep_copy(place.value));
        json_decref(key);
    } else {
        json_object_set_new(place.parent, place.key, replacement(root, place.value));
    }
}

static Text random_part(Text input) {
    Text part = take_part(&input);
    while (input.size > 0 && below(3) == 0) {
        part = take_part(&input);
    }
    return part;
}

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most_size, unsigned seed) {
    random_state = seed;
    const Text part = random_part((Text){(const char *)data, size});
    json_t *root = below(6) > 0 ? json_loadb(part.bytes, part.size, 0, NULL) : NULL;
    char *text = NULL;
    if (root != NULL) {
        mutate_tree(root);
        text = json_dumps(root, JSON_COMPACT);
        json_decref(root);
    }
    const size_t length = text != NULL ? strlen(text) : 0;
    if (text == NULL || size - part.size + length > most_size) {
        free(text);
        return LLVMFuzzerMutate(data, size, most_size);
    }
    const size_t start = (size_t)(part.bytes - (const char *)data);
    memmove(data + start + length, data + start + part.size, size - start - part.size);
    memcpy(data + start, text, length); // NOLINT(bugprone-not-null-terminated-result)
    free(text);
    return size - part.size + length;
}
