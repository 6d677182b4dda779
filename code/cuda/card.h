// Finding a GPU, and what it can do.
#pragma once

#include "ops/precision.h"

typedef struct {
    int index;
    char name[64];
    int capability; // 89 for compute capability 8.9
    size_t memory_bytes;
    char uuid[16]; // tells it from every other card
} Card;

// Makes that card the calling thread's device, or says what is missing.
Status card_select(int index, Card *card);

// Refuses formats that the card lacks, and lists the ones that it has.
Status card_check_precision(const Card *card, const Precision *precision);

Format card_default_matmul(const Card *card);
Format card_default_attention(const Card *card);
