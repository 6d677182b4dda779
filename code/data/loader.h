// Serves samples in their order from one pool in memory, while a thread loads the next.
#pragma once

#include "data/corpus.h"
#include "data/order.h"

typedef struct Loader Loader;

// Takes all the memory it will use. The corpus must outlive the loader.
Status loader_create(const Corpus *corpus, const Order *order, Loader **loader);
void loader_destroy(Loader *loader); // accepts NULL

// The length + 1 tokens of the sample at `position`, valid until the next call.
Status loader_sample(Loader *loader, int64_t position, const int32_t **tokens);
