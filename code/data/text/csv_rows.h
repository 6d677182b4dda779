// Rewrites CSV or TSV as JSONL, with a string for each named column. Each row of the table gives
// one line, which is blank for titles, the header and empty rows.
#pragma once

#include "tokenizer/chat/row_form.h"

typedef struct CsvRows CsvRows;

// `fields` help to find the header. Borrows them and the name.
Status csv_rows_create(const char *name, const RowFields *fields, CsvRows **rows);
void csv_rows_destroy(CsvRows *rows); // accepts NULL

// Appends what the next part of the file gives. The header must begin in the first part.
Status csv_rows_convert(CsvRows *rows, Text part, bool last, Buffer *lines);
