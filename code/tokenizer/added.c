#include "tokenizer/added.h"

#include "base/memory.h"

// The flags lie above the id in a table's value.
static const int64_t STRIPS_LEFT = (int64_t)1 << 32;
static const int64_t STRIPS_RIGHT = (int64_t)1 << 33;

void added_free(AddedTokens *added) {
    table_free(&added->table);
    free(added->sizes);
}

static Status note_size(AddedTokens *added, size_t size) {
    int64_t place = 0;
    while (place < added->size_count && added->sizes[place] > size) {
        place++;
    }
    if (place == added->size_count || added->sizes[place] != size) {
        TRY(RESERVE(&added->sizes, &added->size_capacity, added->size_count + 1));
        memmove(&added->sizes[place + 1], &added->sizes[place],
                (size_t)(added->size_count++ - place) * sizeof size);
        added->sizes[place] = size;
    }
    return STATUS_OK;
}

Status added_add(AddedTokens *added, Text content, AddedToken token) {
    added->first_bytes[(uint8_t)content.bytes[0]] = true;
    TRY(note_size(added, content.size));
    return table_set(&added->table, content,
                     token.id | (token.strips_left ? STRIPS_LEFT : 0) |
                         (token.strips_right ? STRIPS_RIGHT : 0));
}

int32_t added_id(const AddedTokens *added, Text content) {
    const TableEntry *entry = table_find(&added->table, content);
    return entry != NULL ? (int32_t)(entry->value & INT32_MAX) : NO_TOKEN;
}

static inline const TableEntry *longest_at(const AddedTokens *added, Text text, size_t start) {
    if (!added->first_bytes[(uint8_t)text.bytes[start]]) {
        return NULL;
    }
    const TableEntry *entry = NULL;
    for (int64_t i = 0; i < added->size_count && entry == NULL; i++) {
        if (added->sizes[i] <= text.size - start) {
            entry = table_find(&added->table, text_slice(text, start, start + added->sizes[i]));
        }
    }
    return entry;
}

bool added_find(const AddedTokens *added, Text text, size_t from, AddedMatch *match) {
    for (size_t start = from; added->table.count > 0 && start < text.size; start++) {
        const TableEntry *entry = longest_at(added, text, start);
        if (entry == NULL) {
            continue;
        }
        const size_t end = start + entry->key_size;
        *match = (AddedMatch){start, end, end, (int32_t)(entry->value & INT32_MAX)};
        for (size_t step = 1; (entry->value & STRIPS_LEFT) && step > 0; match->start -= step) {
            step = white_space_before(text, from, match->start);
        }
        for (size_t step = 1; (entry->value & STRIPS_RIGHT) && step > 0; match->end += step) {
            step = white_space_at(text, match->end);
        }
        return true;
    }
    return false;
}

bool added_may_touch(const AddedTokens *added, Text text, size_t place) {
    const size_t longest = added->size_count > 0 ? added->sizes[0] : 0;
    if (place + longest > text.size) {
        return true;
    }
    for (size_t start = place > longest ? place - longest : 0; start < place; start++) {
        const TableEntry *entry = longest_at(added, text, start);
        if (entry != NULL && start + entry->key_size >= place) {
            return true;
        }
    }
    return false;
}
