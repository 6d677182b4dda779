# The emulator needs the toolkit's headers, and an x86-64 host for its fibres.
find_package(CUDAToolkit QUIET)
if(NOT OCTET_CUDA OR NOT CUDAToolkit_FOUND OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    return()
endif()

enable_language(CXX) # as must every folder that links the emulator

add_library(emulator STATIC
    block.cpp fibre.cpp intrinsics.cpp launches.cpp matrices.cpp shared_memory.cpp)
target_include_directories(emulator PUBLIC ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/code)
target_include_directories(emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_features(emulator PUBLIC cxx_std_17)
# Fibres return to other stacks than they were called on, which a shadow stack would forbid.
target_compile_options(emulator PRIVATE -fcf-protection=none)

# Without these instructions every fmaf is a call.
include(CheckCSourceRuns)
check_c_source_runs("int main(void) {
    return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }" HOST_HAS_AVX2)
if(HOST_HAS_AVX2)
    target_compile_options(emulator PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-mavx2;-mfma>")
endif()

# A static library of .cu files, compiled for the emulator by the host compiler.
function(add_emulated_library name)
    set(wrappers)
    foreach(source ${ARGN})
        # A wrapper leaves the file itself a CUDA source for other targets.
        get_filename_component(path ${source} ABSOLUTE)
        get_filename_component(stem ${source} NAME_WE)
        set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${name}_sources/${stem}.cpp)
        file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${path}\"\n")
        list(APPEND wrappers ${wrapper})
    endforeach()
    add_library(${name} STATIC ${wrappers})
    target_include_directories(${name} BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/twins)
    target_link_libraries(${name} PUBLIC emulator)
    # A device faults on a misaligned access, and kernels read memory through any type.
    target_compile_options(${name} PRIVATE
        -O2 -fsanitize=alignment -fno-sanitize-recover=alignment -fno-strict-aliasing)
    target_link_options(${name} INTERFACE -fsanitize=alignment)
endfunction()

add_emulated_library(emulator_examples examples.cu)
add_executable(test_emulator_machine test_machine.c)
target_link_libraries(test_emulator_machine PRIVATE test_support emulator_examples)
add_test(NAME test_emulator_machine COMMAND test_emulator_machine)

file(GLOB attention_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/code/cuda/attention*.cu)
add_emulated_library(emulated_attention ${attention_sources})
target_link_libraries(emulated_attention PUBLIC octet_core)
add_executable(test_emulator_attention test_attention.c attention_backend.c attention_run.c)
target_link_libraries(test_emulator_attention PRIVATE test_support emulated_attention)
add_test(NAME test_emulator_attention COMMAND test_emulator_attention)
