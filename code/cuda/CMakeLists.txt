# The host side is a library of its own, so that tests can link it with emulated kernels.
file(GLOB host_sources CONFIGURE_DEPENDS *.c attention/*.c link/*.c matmul/*.c runtime/*.c)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
    PATH_SUFFIXES include)
if(NCCL_INCLUDE_DIR)
    list(FILTER host_sources EXCLUDE REGEX "/without_nccl\\.c$")
else()
    list(FILTER host_sources EXCLUDE REGEX "/nccl\\.c$")
    message(STATUS "Building for one GPU only: nccl.h was not found; set NCCL_INCLUDE_DIR")
endif()
add_library(octet_cuda_host OBJECT ${host_sources})
target_include_directories(octet_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS}
    $<$<BOOL:${NCCL_INCLUDE_DIR}>:${NCCL_INCLUDE_DIR}>)
target_compile_definitions(octet_cuda_host PRIVATE
    OCTET_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(octet_cuda_host PUBLIC octet_core ${CMAKE_DL_LIBS} PRIVATE octet_warnings)

if(TARGET octet_cuda_flags)
    file(GLOB kernels CONFIGURE_DEPENDS attention/*.cu kernels/*.cu link/*.cu matmul/*.cu)
    add_library(octet_cuda STATIC ${kernels})
    target_link_libraries(octet_cuda PUBLIC octet_cuda_flags PRIVATE octet_cuda_host)
    add_subdirectory(cutlass)
    if(TARGET octet_sdpa)
        target_link_libraries(octet_cuda PRIVATE octet_sdpa)
    else()
        target_sources(octet_cuda PRIVATE cudnn/without_sdpa.c)
    endif()
endif()
