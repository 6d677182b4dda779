// What the commands that read documents have in common.
#pragma once

#include "cli/command.h"

#define FIELD_FLAG                                                                                 \
    {                                                                                              \
        .name = "field", .kind = FLAG_TEXT, .placeholder = "KEY",                                  \
        .help = "the column that holds the text", .fallback = "text"                               \
    }

#define ENCODING_FLAG                                                                              \
    {                                                                                              \
        .name = "encoding", .kind = FLAG_TEXT, .placeholder = "NAME",                              \
        .help = "the text's encoding, such as cp1251, if it is not UTF-8"                          \
    }

#define THREADS_FLAG                                                                               \
    {                                                                                              \
        .name = "threads", .kind = FLAG_COUNT, .range = {0, 4096}, .placeholder = "N",             \
        .help = "threads to use; 0 for all cores", .fallback = "0"                                 \
    }

#define INPUT_HELP                                                                                 \
    "An INPUT is a file of text, JSON, JSONL, CSV, TSV or Parquet, a folder, a glob, or - for\n"   \
    "JSON on standard input; any may be packed with gzip, xz, bzip2 or zstd. A text file is a\n"   \
    "document, and so is a row.\n"
