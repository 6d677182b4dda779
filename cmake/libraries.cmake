# The libraries that the product links, gathered in the target octet_libraries.

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET
    inih jansson libpcre2-8 libutf8proc libxxhash libzstd zlib)
find_library(CSV_LIBRARY csv HINTS ${LIBRARIES_zlib_LIBDIR} ${LIBRARIES_LIBRARY_DIRS} REQUIRED)

add_library(octet_libraries INTERFACE)
target_link_libraries(octet_libraries INTERFACE
    PkgConfig::LIBRARIES ${CSV_LIBRARY} OpenMP::OpenMP_C Threads::Threads m ${CMAKE_DL_LIBS})

if(OCTET_LIBARCHIVE)
    pkg_check_modules(LIBARCHIVE REQUIRED IMPORTED_TARGET libarchive)
    target_link_libraries(octet_libraries INTERFACE PkgConfig::LIBARCHIVE)
    target_compile_definitions(octet_libraries INTERFACE OCTET_LIBARCHIVE)
endif()

# OpenSSL's libcrypto checks what libcurl downloads.
if(OCTET_LIBCURL)
    pkg_check_modules(LIBCURL REQUIRED IMPORTED_TARGET libcurl libcrypto)
    target_link_libraries(octet_libraries INTERFACE PkgConfig::LIBCURL)
endif()

# DuckDB is loaded at run time. This link shows a program in the build folder where
# `scripts/setup full` puts it.
set(venv "$ENV{OCTET_VENV}")
if(NOT venv)
    set(venv .venv)
endif()
cmake_path(ABSOLUTE_PATH venv BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
file(CREATE_LINK ${venv}/duckdb ${PROJECT_BINARY_DIR}/duckdb RESULT ignored SYMBOLIC)
