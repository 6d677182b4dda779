#include "base/table.h"

#include "base/hash.h"
#include "base/memory.h"

enum { FIRST_SLOTS = 64, MAX_ENTRIES = 1 << 30 };

void table_free(Table *table) {
    free(table->entries);
    free(table->keys.bytes);
    free(table->slots);
    *table = (Table){0};
}

static uint32_t hash_key(Text key) {
    return (uint32_t)hash_bytes(key.bytes, key.size, 0);
}

// The slot that holds the key, or the empty one where it belongs.
static TableSlot *probe(const Table *table, Text key, uint32_t hash) {
    for (uint32_t place = hash;; place++) {
        TableSlot *slot = &table->slots[place & (table->slot_count - 1)];
        if (slot->entry == 0) {
            return slot;
        }
        if (slot->hash == hash &&
            text_equal(table_key(table, &table->entries[slot->entry - 1]), key)) {
            return slot;
        }
    }
}

const TableEntry *table_find(const Table *table, Text key) {
    if (table->count == 0) {
        return NULL;
    }
    const TableSlot *slot = probe(table, key, hash_key(key));
    return slot->entry != 0 ? &table->entries[slot->entry - 1] : NULL;
}

static Status double_slots(Table *table) {
    const uint32_t count = table->slot_count > 0 ? 2 * table->slot_count : FIRST_SLOTS;
    TableSlot *slots;
    TRY(ALLOCATE(&slots, count));
    for (uint32_t i = 0; i < table->slot_count; i++) {
        if (table->slots[i].entry != 0) {
            uint32_t place = table->slots[i].hash;
            while (slots[place & (count - 1)].entry != 0) {
                place++;
            }
            slots[place & (count - 1)] = table->slots[i];
        }
    }
    free(table->slots);
    table->slots = slots;
    table->slot_count = count;
    return STATUS_OK;
}

Status table_enter(Table *table, Text key, TableEntry **entry) {
    if (table->count == MAX_ENTRIES || table->keys.size + key.size > UINT32_MAX) {
        return FAILED("too many different words: they take over 4 GB");
    }
    if (2 * table->count >= table->slot_count) {
        TRY(double_slots(table));
    }
    const uint32_t hash = hash_key(key);
    TableSlot *slot = probe(table, key, hash);
    if (slot->entry == 0) {
        const TableEntry added = {0, (uint32_t)table->keys.size, (uint32_t)key.size};
        TRY(RESERVE(&table->entries, &table->capacity, table->count + 1));
        TRY(buffer_append(&table->keys, key));
        table->entries[table->count++] = added;
        *slot = (TableSlot){hash, (uint32_t)table->count};
    }
    *entry = &table->entries[slot->entry - 1];
    return STATUS_OK;
}

Status table_set(Table *table, Text key, int64_t value) {
    TableEntry *entry;
    TRY(table_enter(table, key, &entry));
    entry->value = value;
    return STATUS_OK;
}

uint64_t table_fingerprint(const Table *table, uint64_t seed) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < table->count; i++) {
        const Text key = table_key(table, &table->entries[i]);
        sum += hash_number((uint64_t)table->entries[i].value, hash_bytes(key.bytes, key.size, 0));
    }
    return hash_number(sum, seed);
}
