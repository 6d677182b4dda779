#include "data/loader.h"

#include "base/memory.h"

#include <pthread.h>

enum { NO_POOL = -1 };

typedef struct {
    int64_t number;  // NO_POOL unless all of it has been read
    int32_t *tokens; // [blocks, block_stride]
} Pool;

// While the thread runs, it alone uses `spare` and `reader`.
struct Loader {
    const Corpus *corpus;
    Order order;
    int64_t block_stride;
    Pool current, spare;
    FrameReader reader;
    pthread_t thread;
    bool thread_started;
};

Status loader_create(const Corpus *corpus, const Order *order, Loader **loader) {
    TRY(ALLOCATE(loader, 1));
    **loader = (Loader){.corpus = corpus,
                        .order = *order,
                        .block_stride = order->block_samples * order->length + 1,
                        .current.number = NO_POOL,
                        .spare.number = NO_POOL};
    const int64_t tokens = order_most_pool_blocks(order) * (*loader)->block_stride;
    Status status = ALLOCATE(&(*loader)->current.tokens, tokens);
    if (status == STATUS_OK) {
        status = ALLOCATE(&(*loader)->spare.tokens, tokens);
    }
    if (status != STATUS_OK) {
        loader_destroy(*loader);
        *loader = NULL;
    }
    return status;
}

static void wait_for_thread(Loader *loader) {
    if (loader->thread_started) {
        pthread_join(loader->thread, NULL);
        loader->thread_started = false;
    }
}

void loader_destroy(Loader *loader) {
    if (loader != NULL) {
        wait_for_thread(loader);
        frame_reader_free(&loader->reader);
        free(loader->current.tokens);
        free(loader->spare.tokens);
        free(loader);
    }
}

static Status load_spare(Loader *loader, int64_t pool) {
    loader->spare.number = NO_POOL;
    for (int64_t block = 0; block < order_pool_blocks(&loader->order, pool); block++) {
        const TokenRange range = order_block(&loader->order, pool, block);
        TRY(corpus_read(loader->corpus, &loader->reader, range.first, range.count,
                        loader->spare.tokens + block * loader->block_stride));
    }
    loader->spare.number = pool;
    return STATUS_OK;
}

// A failure here is not an error yet. If the pool is ever needed, it is read again by the thread
// that needs it, and so is one for which no thread could be started.
static void *prefetch(void *context) {
    Loader *loader = context;
    load_spare(loader, loader->current.number + 1);
    return NULL;
}

static Status enter_pool(Loader *loader, int64_t pool) {
    wait_for_thread(loader);
    if (loader->spare.number != pool) {
        TRY(load_spare(loader, pool));
    }
    const Pool loaded = loader->spare;
    loader->spare = loader->current;
    loader->current = loaded;
    loader->thread_started = pthread_create(&loader->thread, NULL, prefetch, loader) == 0;
    return STATUS_OK;
}

Status loader_sample(Loader *loader, int64_t position, const int32_t **tokens) {
    const SamplePlace place = order_sample(&loader->order, position);
    if (place.pool != loader->current.number) {
        TRY(enter_pool(loader, place.pool));
    }
    *tokens = loader->current.tokens + place.block * loader->block_stride + place.offset;
    return STATUS_OK;
}
