#include "tokenizer/word_cache.h"

#include "base/hash.h"
#include "base/memory.h"

enum { FIRST_SLOTS = 64, MOST_WORDS = 1 << 18, MOST_WORD_BYTES = 256 };
enum { RECORD_SIZE, RECORD_COUNT, RECORD_IDS };

void word_cache_free(WordCache *cache) {
    free(cache->slots);
    free(cache->records.ids);
    *cache = (WordCache){0};
}

HashedWord word_cache_hash(const WordCache *cache, Text word) {
    const uint32_t hash = (uint32_t)XXH3_64bits(word.bytes, word.size);
    if (cache->count > 0) {
        __builtin_prefetch(&cache->slots[hash & (cache->slot_count - 1)]);
    }
    return (HashedWord){word, hash};
}

void word_cache_fetch(const WordCache *cache, HashedWord word) {
    if (cache->count > 0) {
        __builtin_prefetch(
            &cache->records.ids[cache->slots[word.hash & (cache->slot_count - 1)].entry]);
    }
}

const int32_t *word_cache_find(const WordCache *cache, HashedWord word) {
    for (uint32_t place = word.hash; cache->count > 0; place++) {
        const TableSlot slot = cache->slots[place & (cache->slot_count - 1)];
        if (slot.entry == 0) {
            break;
        }
        const int32_t *record = &cache->records.ids[slot.entry - 1];
        if (slot.hash == word.hash && (size_t)record[RECORD_SIZE] == word.text.size &&
            memcmp(&record[RECORD_IDS + record[RECORD_COUNT]], word.text.bytes, word.text.size) ==
                0) {
            return &record[RECORD_COUNT];
        }
    }
    return NULL;
}

static void put_slot(TableSlot *slots, uint32_t slot_count, TableSlot slot) {
    uint32_t place = slot.hash;
    while (slots[place & (slot_count - 1)].entry != 0) {
        place++;
    }
    slots[place & (slot_count - 1)] = slot;
}

static Status double_slots(WordCache *cache) {
    const uint32_t count = cache->slot_count > 0 ? 2 * cache->slot_count : FIRST_SLOTS;
    TableSlot *slots;
    TRY(ALLOCATE(&slots, count));
    for (uint32_t i = 0; i < cache->slot_count; i++) {
        if (cache->slots[i].entry != 0) {
            put_slot(slots, count, cache->slots[i]);
        }
    }
    free(cache->slots);
    cache->slots = slots;
    cache->slot_count = count;
    return STATUS_OK;
}

Status word_cache_add(WordCache *cache, HashedWord word, const int32_t *ids, int32_t count) {
    if (word.text.size > MOST_WORD_BYTES) {
        return STATUS_OK;
    }
    if (cache->count == MOST_WORDS) {
        word_cache_free(cache);
    }
    if (2 * cache->count >= cache->slot_count) {
        TRY(double_slots(cache));
    }
    TokenList *records = &cache->records;
    const int64_t length =
        RECORD_IDS + count + (int64_t)((word.text.size + sizeof *ids - 1) / sizeof *ids);
    TRY(RESERVE(&records->ids, &records->capacity, records->count + length));
    int32_t *record = &records->ids[records->count];
    record[RECORD_SIZE] = (int32_t)word.text.size;
    record[RECORD_COUNT] = count;
    memcpy(&record[RECORD_IDS], ids, (size_t)count * sizeof *ids);
    memcpy(&record[RECORD_IDS + count], word.text.bytes, word.text.size);
    put_slot(cache->slots, cache->slot_count, (TableSlot){word.hash, (uint32_t)records->count + 1});
    records->count += length;
    cache->count++;
    return STATUS_OK;
}
