# These use the shared library, as a user's program does.
target_link_libraries(test_library_api PRIVATE octet_library)

add_executable(print_logits print_logits.c)
target_link_libraries(print_logits PRIVATE octet_library)
set_target_properties(print_logits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
