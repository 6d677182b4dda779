#include "data/text/parquet.h"

#include "base/memory.h"
#include "base/size.h"
#include "data/text/duckdb.h"

#include <stdio.h>

// DuckDB fetches nothing, writes nothing and keeps nothing that it has read.
static const char *const OPTIONS[][2] = {
    {"autoinstall_known_extensions", "false"},
    {"autoload_known_extensions", "false"},
    {"enable_external_file_cache", "false"},
    {"temp_directory", ""},
    {"threads", "1"},
    {"memory_limit", "4GiB"},
};

struct Parquet {
    const char *name;
    char path[32]; // by descriptor, since DuckDB would take a name for a glob or an address
    DuckDb duckdb;
    void *database, *connection, *statement;
    DuckResult result;
    void *chunk;
    uint64_t chunk_rows, next; // within the chunk
    int64_t rows, rows_read;
};

static Status failure(const Parquet *parquet, const char *message) {
    message = message != NULL ? message : "DuckDB gives no reason";
    return BAD_INPUT("%s cannot be read as Parquet: %.*s", parquet->name,
                     (int)strcspn(message, "\n"), message);
}

static Status connect_to_memory(Parquet *parquet) {
    const DuckDb *duckdb = &parquet->duckdb;
    void *config = NULL;
    bool failed = duckdb->create_config(&config) != 0;
    for (int64_t i = 0; i < COUNT_OF(OPTIONS) && !failed; i++) {
        failed = duckdb->set_config(config, OPTIONS[i][0], OPTIONS[i][1]) != 0;
    }
    failed = failed || duckdb->open_ext(NULL, &parquet->database, config, NULL) != 0 ||
             duckdb->connect(parquet->database, &parquet->connection) != 0;
    duckdb->destroy_config(&config);
    return failed ? FAILED("cannot start DuckDB to read %s; it takes version 1.3 or later",
                           parquet->name)
                  : STATUS_OK;
}

static void end_query(Parquet *parquet) {
    parquet->duckdb.destroy_data_chunk(&parquet->chunk);
    parquet->duckdb.destroy_result(&parquet->result);
    parquet->duckdb.destroy_prepare(&parquet->statement);
}

// The chunk has no rows after the last.
static Status fetch(Parquet *parquet) {
    const DuckDb *duckdb = &parquet->duckdb;
    duckdb->destroy_data_chunk(&parquet->chunk);
    parquet->chunk = duckdb->fetch_chunk(parquet->result);
    parquet->chunk_rows = parquet->chunk != NULL ? duckdb->data_chunk_get_size(parquet->chunk) : 0;
    parquet->next = 0;
    const char *error = duckdb->result_error(&parquet->result);
    return error != NULL ? failure(parquet, error) : STATUS_OK;
}

static Status start_query(Parquet *parquet, const char *query) {
    const DuckDb *duckdb = &parquet->duckdb;
    end_query(parquet);
    if (duckdb->prepare(parquet->connection, query, &parquet->statement) != 0) {
        return failure(parquet, duckdb->prepare_error(parquet->statement));
    }
    if (duckdb->execute_prepared_streaming(parquet->statement, &parquet->result) != 0) {
        return failure(parquet, duckdb->result_error(&parquet->result));
    }
    return fetch(parquet);
}

static Status select_column(Parquet *parquet, const char *column) {
    char query[160];
    snprintf(query, sizeof query, "SELECT %s FROM read_parquet('%s') AS octet_row", column,
             parquet->path);
    return start_query(parquet, query);
}

static const void *chunk_values(const Parquet *parquet) {
    return parquet->duckdb.vector_get_data(
        parquet->duckdb.data_chunk_get_vector(parquet->chunk, 0));
}

Status parquet_open(const char *name, int descriptor, Parquet **parquet) {
    DuckDb duckdb;
    TRY(duckdb_load(name, &duckdb));
    TRY(ALLOCATE(parquet, 1));
    Parquet *opened = *parquet;
    *opened = (Parquet){.name = name, .duckdb = duckdb};
    snprintf(opened->path, sizeof opened->path, "/proc/self/fd/%d", descriptor);
    TRY(connect_to_memory(opened));
    TRY(start_query(opened, "SET streaming_buffer_size = '1KB'")); // one chunk at a time
    TRY(select_column(opened, "count(*)"));
    opened->rows = opened->chunk_rows > 0 ? *(const int64_t *)chunk_values(opened) : 0;
    return select_column(opened, "to_json(octet_row)");
}

void parquet_close(Parquet *parquet) {
    if (parquet != NULL) {
        end_query(parquet);
        parquet->duckdb.disconnect(&parquet->connection);
        parquet->duckdb.close(&parquet->database);
        free(parquet);
    }
}

// A column that holds JSON text keeps its line breaks.
static Status append_line(Buffer *lines, const DuckString *row) {
    const bool is_inline = row->size <= sizeof *row - offsetof(DuckString, prefix);
    const char *bytes = is_inline ? (const char *)row + offsetof(DuckString, prefix) : row->bytes;
    const size_t start = lines->size;
    TRY(buffer_append(lines, (Text){bytes, row->size}));
    for (char *at = lines->bytes + start;
         (at = memchr(at, '\n', (size_t)(lines->bytes + lines->size - at))) != NULL;) {
        *at = ' ';
    }
    return buffer_append(lines, text_of("\n"));
}

Status parquet_read(Parquet *parquet, size_t size, Buffer *lines) {
    for (const size_t end = lines->size + size; lines->size < end && parquet->chunk_rows > 0;) {
        TRY(append_line(lines, (const DuckString *)chunk_values(parquet) + parquet->next++));
        parquet->rows_read++;
        if (parquet->next == parquet->chunk_rows) {
            TRY(fetch(parquet));
        }
    }
    return STATUS_OK;
}

double parquet_progress(const Parquet *parquet) {
    return parquet->rows_read < parquet->rows ? (double)parquet->rows_read / (double)parquet->rows
                                              : 1;
}
