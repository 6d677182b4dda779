#include "tokenizer/learn.h"

#include "base/size.h"

// A key of the queue holds a pair's index, under its count turned upside down.
enum { INDEX_BITS = 28, MAX_PAIRS = 1 << INDEX_BITS };
static const int64_t MAX_COUNT = ((int64_t)1 << (64 - INDEX_BITS)) - 1;

typedef struct {
    int32_t *ids;
    int64_t length, count;
} Word;

typedef struct {
    TokenPair tokens;
    TokenList words; // the indices of those it occurs in, or once did
} Pair;

typedef struct {
    Word *words;
    int32_t *ids; // of all words
    Table counts; // TokenPair -> occurrences
    Pair *pairs;  // in the order of the table's entries
    int64_t pair_count, pair_capacity;
    int64_t queued; // pairs that have entered the queue
    Heap queue;     // its counts may be stale, but only ever too high
} Learner;

// Adds or, with a negative sign, takes away one occurrence of a pair in a word.
static Status tally(Learner *learner, TokenPair tokens, int32_t word, int sign) {
    TableEntry *entry;
    TRY(table_enter(&learner->counts, pair_key(&tokens), &entry));
    entry->value += sign * learner->words[word].count;
    const int64_t index = entry - learner->counts.entries;
    if (index == MAX_PAIRS) {
        return BAD_INPUT("the text has too many different pairs; learn from a part of it");
    }
    if (index == learner->pair_count) {
        TRY(RESERVE(&learner->pairs, &learner->pair_capacity, index + 1));
        learner->pairs[learner->pair_count++] = (Pair){.tokens = tokens};
    }
    TokenList *words = &learner->pairs[index].words;
    const bool listed = words->count > 0 && words->ids[words->count - 1] == word;
    return sign > 0 && !listed ? tokens_append(words, &word, 1) : STATUS_OK;
}

static Status start(Learner *learner, const Table *words) {
    TRY(ALLOCATE(&learner->words, words->count));
    TRY(ALLOCATE(&learner->ids, (int64_t)words->keys.size));
    for (int32_t index = 0; index < words->count; index++) {
        const TableEntry *entry = &words->entries[index];
        Word *word = &learner->words[index];
        *word = (Word){&learner->ids[entry->key_start], entry->key_size, entry->value};
        tokens_unpack(table_key(words, entry).bytes, word->length, 1, word->ids);
        for (int64_t i = 1; i < word->length; i++) {
            TRY(tally(learner, (TokenPair){word->ids[i - 1], word->ids[i]}, index, 1));
        }
    }
    return STATUS_OK;
}

static uint64_t queue_key(const Learner *learner, int64_t pair) {
    const int64_t count = min_i64(learner->counts.entries[pair].value, MAX_COUNT);
    return (uint64_t)(MAX_COUNT - count) << INDEX_BITS | (uint64_t)pair;
}

static Status enqueue(Learner *learner, int64_t pair) {
    return learner->counts.entries[pair].value > 0
               ? heap_push(&learner->queue, queue_key(learner, pair))
               : STATUS_OK;
}

// Gives -1 when no pair is left. Only new pairs have gained since the last call.
static Status take_commonest(Learner *learner, int64_t *pair) {
    while (learner->queued < learner->pair_count) {
        TRY(enqueue(learner, learner->queued++));
    }
    while (learner->queue.count > 0) {
        const uint64_t key = heap_pop(&learner->queue);
        *pair = (int64_t)(key % MAX_PAIRS);
        if (key == queue_key(learner, *pair)) {
            return STATUS_OK;
        }
        TRY(enqueue(learner, *pair));
    }
    *pair = -1;
    return STATUS_OK;
}

static Status merge_in_word(Learner *learner, int32_t index, TokenPair pair, int32_t merged) {
    Word *word = &learner->words[index];
    int32_t *ids = word->ids;
    int64_t kept = 0;
    for (int64_t i = 0; i < word->length; i++) {
        if (ids[i] != pair.left || i + 1 == word->length || ids[i + 1] != pair.right) {
            ids[kept++] = ids[i];
            continue;
        }
        if (kept > 0) {
            TRY(tally(learner, (TokenPair){ids[kept - 1], pair.left}, index, -1));
            TRY(tally(learner, (TokenPair){ids[kept - 1], merged}, index, 1));
        }
        if (i + 2 < word->length) {
            TRY(tally(learner, (TokenPair){pair.right, ids[i + 2]}, index, -1));
            TRY(tally(learner, (TokenPair){merged, ids[i + 2]}, index, 1));
        }
        ids[kept++] = merged;
        i++;
    }
    word->length = kept;
    return STATUS_OK;
}

static Status merge_until(Learner *learner, TokenPair *merges, int64_t *count) {
    for (int32_t rank = 0; rank < *count; rank++) {
        int64_t best;
        TRY(take_commonest(learner, &best));
        if (best < 0) {
            *count = rank;
            break;
        }
        const Pair pair = learner->pairs[best]; // a copy, since the array will move
        merges[rank] = pair.tokens;
        for (int64_t i = 0; i < pair.words.count; i++) {
            TRY(merge_in_word(learner, pair.words.ids[i], pair.tokens, 256 + rank));
        }
    }
    return STATUS_OK;
}

Status learn_merges(const Table *words, TokenPair *merges, int64_t *count) {
    Learner learner = {0};
    Status status = start(&learner, words);
    if (status == STATUS_OK) {
        status = merge_until(&learner, merges, count);
    }
    for (int64_t i = 0; i < learner.pair_count; i++) {
        free(learner.pairs[i].words.ids);
    }
    free(learner.pairs);
    table_free(&learner.counts);
    free(learner.queue.keys);
    free(learner.ids);
    free(learner.words);
    return status;
}
