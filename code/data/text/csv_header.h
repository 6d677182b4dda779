// Finds the header of a CSV or TSV file, and with it the delimiter.
#pragma once

#include "tokenizer/chat/row_form.h"

#include <csv.h>

enum { NO_DELIMITER = 0xff }; // which UTF-8 never has

typedef struct {
    size_t offset;     // of the header in the file; titles may stand above it
    int64_t row;       // counted from 1, as a spreadsheet does
    uint8_t delimiter; // NO_DELIMITER for a single column, whose commas need no quotes
    bool is_padded;    // a space follows each delimiter, as when a table is typed
} CsvHeader;

// The header is the first row with a name that row_known_column knows, unless a row as
// wide stands above it. Failing that, it is the first row that is not empty.
Status csv_header_find(Text start, const RowFields *fields, CsvHeader *header);

// A cell of the header without the spaces around it, and spelt as a known name if only its case
// differs.
Text csv_column_name(Text cell, const RowFields *fields);

// Spaces are kept unless they are padding. Release the parser with csv_free.
void csv_parser_start(struct csv_parser *parser, const CsvHeader *header, unsigned char options);
