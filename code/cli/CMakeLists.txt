# Each cmd_NAME.c defines NAME_command, and becomes `octet NAME`.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
foreach(source ${sources})
    if(source MATCHES "^cmd_(.*)\\.c$")
        string(APPEND declarations "extern const Command ${CMAKE_MATCH_1}_command;\n")
        string(APPEND addresses "&${CMAKE_MATCH_1}_command, ")
    endif()
endforeach()
configure_file(commands.c.in commands.c @ONLY)

# The whole program but its devices, so that tests can link it with emulated ones.
add_library(octet_cli OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/commands.c)
target_link_libraries(octet_cli PUBLIC octet_core PRIVATE octet_warnings)

add_executable(octet)
target_link_libraries(octet PRIVATE octet_cli $<TARGET_NAME_IF_EXISTS:octet_device>)
set_target_properties(octet PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
