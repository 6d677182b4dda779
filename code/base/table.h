// A hash table from byte strings to numbers, which keeps its entries in the order of their arrival.
#pragma once

#include "base/text.h"

typedef struct {
    int64_t value;
    uint32_t key_start, key_size; // in `keys`
} TableEntry;

typedef struct {
    uint32_t hash;
    uint32_t entry; // its index plus 1, or 0 in an empty slot
} TableSlot;

// Start from {0}.
typedef struct {
    TableEntry *entries;
    int64_t count, capacity;
    Buffer keys;
    TableSlot *slots;
    uint32_t slot_count; // a power of two
} Table;

void table_free(Table *table); // leaves it empty and ready for use

// Entries move when the table grows.
const TableEntry *table_find(const Table *table, Text key); // NULL if absent

// Finds the key's entry, or adds one of value 0.
Status table_enter(Table *table, Text key, TableEntry **entry);

Status table_set(Table *table, Text key, int64_t value);

static inline Text table_key(const Table *table, const TableEntry *entry) {
    return (Text){table->keys.bytes + entry->key_start, entry->key_size};
}

// Depends on every key and value, and not on their order.
uint64_t table_fingerprint(const Table *table, uint64_t seed);
