// What the commands that read documents have in common.
#pragma once

#include "cli/command.h"

#define FIELD_FLAG                                                                                 \
    {                                                                                              \
        .name = "field", .kind = FLAG_TEXT, .placeholder = "KEY",                                  \
        .help = "the JSONL key that holds the text", .fallback = "text"                            \
    }

#define THREADS_FLAG                                                                               \
    {                                                                                              \
        .name = "threads", .kind = FLAG_COUNT, .range = {0, 4096}, .placeholder = "N",             \
        .help = "threads to use; 0 for all cores", .fallback = "0"                                 \
    }

#define INPUT_HELP                                                                                 \
    "An INPUT is a text file, a JSONL file, a folder, a glob, or - for JSONL on standard\n"        \
    "input; any of them may be packed with zstd. A file is a document, and so is a JSONL line.\n"
