# The man page is written by a program that holds the commands and the table of settings, so a
# cross-build has one only if it has an emulator.
if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
    return()
endif()

add_executable(write_manual write_manual.c)
target_link_libraries(write_manual PRIVATE octet_commands octet_device octet_warnings)

set(template ${CMAKE_CURRENT_SOURCE_DIR}/octet.1.in)
add_custom_command(OUTPUT ${PROJECT_BINARY_DIR}/octet.1
    COMMAND write_manual ${template} ${PROJECT_BINARY_DIR}/octet.1
    DEPENDS write_manual ${template}
    VERBATIM)
add_custom_target(octet_man_page ALL DEPENDS ${PROJECT_BINARY_DIR}/octet.1)
