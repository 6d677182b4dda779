# The libraries that the product links, gathered in the target octet_libraries.

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET inih jansson libpcre2-8 libutf8proc libxxhash libzstd)

add_library(octet_libraries INTERFACE)
target_link_libraries(octet_libraries INTERFACE
    PkgConfig::LIBRARIES OpenMP::OpenMP_C Threads::Threads m)
