#include "data/text/duckdb.h"

#include "base/size.h"

#include <dlfcn.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#define FUNCTION(name)                                                                             \
    { "duckdb_" #name, offsetof(DuckDb, name) }

static const struct {
    const char *name;
    size_t offset;
} FUNCTIONS[] = {
    FUNCTION(create_config),
    FUNCTION(set_config),
    FUNCTION(destroy_config),
    FUNCTION(open_ext),
    FUNCTION(close),
    FUNCTION(connect),
    FUNCTION(disconnect),
    FUNCTION(prepare),
    FUNCTION(prepare_error),
    FUNCTION(destroy_prepare),
    FUNCTION(execute_prepared_streaming),
    FUNCTION(result_error),
    FUNCTION(destroy_result),
    FUNCTION(fetch_chunk),
    FUNCTION(data_chunk_get_size),
    FUNCTION(data_chunk_get_vector),
    FUNCTION(vector_get_data),
    FUNCTION(destroy_data_chunk),
};

static Status missing(const char *needed_for) {
    return BAD_INPUT(
        "%s is Parquet, which needs DuckDB's C library: run `conda install -c "
        "conda-forge libduckdb=1.3`, and set OCTET_DUCKDB to its lib/libduckdb.so (%s)",
        needed_for, dlerror());
}

static void *open_library(void) {
    const char *chosen = getenv("OCTET_DUCKDB");
    if (chosen != NULL && chosen[0] != '\0') {
        return dlopen(chosen, RTLD_NOW | RTLD_LOCAL);
    }
    void *library = dlopen("$ORIGIN/duckdb/lib/libduckdb.so", RTLD_NOW | RTLD_LOCAL);
    return library != NULL ? library : dlopen("libduckdb.so", RTLD_NOW | RTLD_LOCAL);
}

Status duckdb_load(const char *needed_for, DuckDb *duckdb) {
    void *library = open_library();
    for (int64_t i = 0; i < COUNT_OF(FUNCTIONS); i++) {
        void *address = library != NULL ? dlsym(library, FUNCTIONS[i].name) : NULL;
        if (address == NULL) {
            return missing(needed_for);
        }
        memcpy((char *)duckdb + FUNCTIONS[i].offset, &address, sizeof address);
    }
    return STATUS_OK;
}
