pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

file(GLOB support CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PUBLIC OCTET_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC octet_core PkgConfig::CHECK)

# Each AREA/test_NAME.c is a Check program named test_AREA_NAME.
file(GLOB programs CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.c)
list(FILTER programs EXCLUDE REGEX "^(cuda|emulator)/")
foreach(source ${programs})
    string(REGEX REPLACE "(.*)/test_(.*)\\.c" "test_\\1_\\2" name ${source})
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE test_support $<TARGET_NAME_IF_EXISTS:octet_device>)
    add_test(NAME ${name} COMMAND ${name})
endforeach()

# See the marker of this name in pyproject.toml.
set_tests_properties(test_gpt_against_reference PROPERTIES LABELS long_arithmetic)

# Software intrinsics pass wide vectors by value, and take long to optimise fully.
foreach(isa amx avx512_bf16 avx_vnni)
    target_compile_options(test_cpu_${isa} PRIVATE -O1 -Wno-psabi)
endforeach()

# These folders build programs of their own.
foreach(folder emulator cuda library faults fuzz)
    add_subdirectory(${folder})
endforeach()
