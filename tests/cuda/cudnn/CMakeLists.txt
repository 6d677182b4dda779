# The real cuDNN makes plans without a GPU, given a description of one and a driver that pretends to
# load their kernels. That driver has each function of the toolkit's stub.
find_library(CUDNN_GRAPH_LIBRARY libcudnn_graph.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR})
find_file(CUDA_DRIVER_STUB libcuda.so PATHS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH)
if(NOT TARGET octet_sdpa OR NOT CUDNN_GRAPH_LIBRARY OR NOT CUDA_DRIVER_STUB)
    add_skipped_test(test_cuda_cudnn_plans "the build has no cuDNN, or no stub of the driver")
    return()
endif()

file(STRINGS ${CUDA_DRIVER_STUB} functions REGEX "^cu[A-Z][A-Za-z0-9_]*$")
list(REMOVE_DUPLICATES functions)
list(TRANSFORM functions REPLACE "^(cu(Library|Kernel|Module|Func).*)" "RETURNS(\\1, 0)")
list(TRANSFORM functions REPLACE "^(cu.*)" "RETURNS(\\1, 34)") # CUDA_ERROR_STUB_LIBRARY
list(JOIN functions "\n" functions)
file(CONFIGURE OUTPUT driver_functions.c CONTENT
    "#define RETURNS(name, status) __attribute__((weak)) int name(void) { return status; }
${functions}\n")
add_library(loading_driver SHARED loading_driver.c ${CMAKE_CURRENT_BINARY_DIR}/driver_functions.c)
target_compile_options(loading_driver PRIVATE -O0)
set_target_properties(loading_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default)

add_executable(test_cuda_cudnn_plans test_plans.c)
target_include_directories(test_cuda_cudnn_plans SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_link_libraries(test_cuda_cudnn_plans PRIVATE test_support octet_cuda loading_driver)
target_link_options(test_cuda_cudnn_plans PRIVATE LINKER:--wrap=dlsym,--no-as-needed)
add_test(NAME test_cuda_cudnn_plans COMMAND test_cuda_cudnn_plans)
