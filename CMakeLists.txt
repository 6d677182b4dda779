cmake_minimum_required(VERSION 3.20)
project(octet VERSION 0.1.0 LANGUAGES C)

set(OCTET_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set_property(CACHE OCTET_CUDA PROPERTY STRINGS AUTO ON OFF)
option(OCTET_TESTS "Build the tests, which need Check" OFF)
option(OCTET_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(OCTET_WERROR "Treat warnings in the source as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/compiler.cmake)
include(cmake/libraries.cmake)
include(cmake/cuda.cmake)
add_subdirectory(code)
add_subdirectory(bench)

if(OCTET_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
