// The part of DuckDB's C interface that we call. The library is large, so it is loaded when it is
// first needed, and building needs neither it nor its header.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

// duckdb_result, whose members are DuckDB's own.
typedef struct {
    void *members[6];
} DuckResult;

// duckdb_string_t. Up to 12 bytes lie in the place of `prefix` and `bytes`.
typedef struct {
    uint32_t size;
    char prefix[4];
    const char *bytes;
} DuckString;

// Each is duckdb_NAME. Handles are pointers, and an int is 0 for success.
typedef struct {
    int (*create_config)(void **config);
    int (*set_config)(void *config, const char *name, const char *value);
    void (*destroy_config)(void **config);
    int (*open_ext)(const char *path, void **database, void *config, char **error);
    void (*close)(void **database);
    int (*connect)(void *database, void **connection);
    void (*disconnect)(void **connection);
    int (*prepare)(void *connection, const char *query, void **statement);
    const char *(*prepare_error)(void *statement);
    void (*destroy_prepare)(void **statement);
    int (*execute_prepared_streaming)(void *statement, DuckResult *result);
    const char *(*result_error)(DuckResult *result);
    void (*destroy_result)(DuckResult *result);
    void *(*fetch_chunk)(DuckResult result);
    uint64_t (*data_chunk_get_size)(void *chunk);
    void *(*data_chunk_get_vector)(void *chunk, uint64_t column);
    void *(*vector_get_data)(void *vector);
    void (*destroy_data_chunk)(void **chunk);
} DuckDb;

// From the file that $OCTET_DUCKDB names; or else from duckdb/lib/ beside the program, or where the
// system finds it. It stays loaded. `needed_for` is the file that an error names.
Status duckdb_load(const char *needed_for, DuckDb *duckdb);
