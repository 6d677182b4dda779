# Adds gemm.h's functions to octet_cuda, and CUTLASS's kernels behind them if its headers are found.
option(OCTET_CUTLASS "Apply the scales of int8 matmuls in CUTLASS's kernels, if it is found" ON)

add_library(octet_cutlass OBJECT gemm.c)
target_link_libraries(octet_cutlass PRIVATE octet_core octet_warnings)
target_include_directories(octet_cutlass SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_sources(octet_cuda PRIVATE $<TARGET_OBJECTS:octet_cutlass>)

set(version 0)
if(OCTET_CUTLASS)
    find_path(CUTLASS_INCLUDE_DIR cutlass/version.h HINTS ${venv}/cutlass/include)
endif()
if(OCTET_CUTLASS AND EXISTS ${CUTLASS_INCLUDE_DIR}/cutlass/version.h)
    file(READ ${CUTLASS_INCLUDE_DIR}/cutlass/version.h text)
    if(text MATCHES "_MAJOR (4)\n#define CUTLASS_MINOR ([2-9])\n#define CUTLASS_PATCH ([0-9])")
        set(version ${CMAKE_MATCH_1}${CMAKE_MATCH_2}${CMAKE_MATCH_3})
    endif()
endif()
target_compile_definitions(octet_cutlass PRIVATE OCTET_CUTLASS_VERSION=${version})
if(NOT version)
    message(STATUS "Building without CUTLASS 4.2, so int8 is slower; scripts/setup fetches it")
    return()
endif()

# Its licence, which heads each of its files, must go with the program.
string(REGEX MATCH "Copyright.*SUCH DAMAGE\\." licence "${text}")
string(REGEX REPLACE "\n \\* ?" "\n" licence "${licence}")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/copyright-cutlass "${licence}\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/copyright-cutlass TYPE DOC)

# These cannot take octet_cuda_flags, since CUTLASS needs exceptions and the C++ library. Its
# assertions would make the compiler run the wgmma instructions one at a time. Without fused
# multiply-adds an epilogue rounds as octet's own kernels do.
function(add_cutlass_kernels family)
    add_library(octet_cutlass_${family} OBJECT ${family}.cu)
    target_include_directories(octet_cutlass_${family} PRIVATE ${PROJECT_SOURCE_DIR}/code)
    target_include_directories(octet_cutlass_${family} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
    target_compile_definitions(octet_cutlass_${family} PRIVATE NDEBUG)
    target_compile_options(octet_cutlass_${family} PRIVATE
        --expt-relaxed-constexpr --fmad=false ${ARGN})
    target_sources(octet_cuda PRIVATE $<TARGET_OBJECTS:octet_cutlass_${family}>)
    string(TOUPPER ${family} name)
    target_compile_definitions(octet_cutlass PRIVATE OCTET_CUTLASS_${name})
endfunction()

set(cards ${CMAKE_CUDA_ARCHITECTURES})
if(cards STREQUAL native AND CMAKE_CUDA_ARCHITECTURES_NATIVE)
    set(cards ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()
if(NOT cards OR cards MATCHES "(^|;)(8|12|all|native|90(a?-virtual)?(;|$))")
    add_cutlass_kernels(sm80 ${octet_gencodes})
endif()
# sm_90a runs on capability 9.0 alone, so these get neither other architectures nor PTX.
if(NOT cards OR cards MATCHES "(^|;)(90|all|native)")
    add_cutlass_kernels(sm90 -gencode=arch=compute_90a,code=sm_90a)
    set_target_properties(octet_cutlass_sm90 PROPERTIES CUDA_ARCHITECTURES OFF)
endif()
