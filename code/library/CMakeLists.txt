# liboctet.so. It exports what octet.h declares, and nothing from the archives inside it.
add_library(octet_library SHARED library.c)
target_include_directories(octet_library INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/code>)
target_link_libraries(octet_library PRIVATE octet_device octet_warnings)
target_link_options(octet_library PRIVATE LINKER:--exclude-libs,ALL
    LINKER:--undefined=device_open) # only octet_core calls it, and that is linked later
set_target_properties(octet_library PROPERTIES
    OUTPUT_NAME octet
    EXPORT_NAME octet
    VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR}
    PUBLIC_HEADER ${PROJECT_SOURCE_DIR}/code/octet.h
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(octet_example example.c)
target_link_libraries(octet_example PRIVATE octet_library octet_warnings)
set_target_properties(octet_example PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
