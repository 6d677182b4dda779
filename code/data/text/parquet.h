// Reads Parquet as JSONL, through DuckDB.
#pragma once

#include "base/text.h"

typedef struct Parquet Parquet;

// Every Parquet file starts so, and no text does.
static inline bool starts_like_parquet(Text start) {
    return text_starts_with(start, text_of("PAR1\x15")) ||
           text_starts_with(start, text_of("PAR1\x19"));
}

// Borrows the name and the descriptor. If `*parquet` is set, close it even after a failure.
Status parquet_open(const char *name, int descriptor, Parquet **parquet);
void parquet_close(Parquet *parquet); // accepts NULL

// Appends whole lines until there are `size` more bytes; none at the end.
Status parquet_read(Parquet *parquet, size_t size, Buffer *lines);

// The part of the rows that has been read.
double parquet_progress(const Parquet *parquet);
