// The "pre_tokenizer" of a tokenizer.json, and the "decoder" that undoes it.
#pragma once

#include "tokenizer/splitter.h"

// Adds its steps to a splitter that has its normalizer. Without ByteLevel, BPE is over characters.
Status pre_tokenizer_read(const json_t *step, Splitter *splitter, bool *byte_level);

// For BPE over characters. Refuses a decoder that does more than restore spaces and bytes, and sets
// `*strips_space` if it removes the space that starts a text.
Status decoder_read(const json_t *step, bool *strips_space);
