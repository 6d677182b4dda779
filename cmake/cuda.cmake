# Finds the toolkit as OCTET_CUDA asks. If nvcc is to be used, the target octet_cuda_flags exists,
# and carries what every .cu file is compiled and linked with.

if(NOT OCTET_CUDA)
    return()
endif()

set(oldest_toolkit 12.4)
find_package(CUDAToolkit ${oldest_toolkit} QUIET)
if(CUDAToolkit_FOUND AND OCTET_SANITIZE)
    return() # NVIDIA's runtime cannot run under a sanitizer, but the tests' emulated device can
endif()
if(CUDAToolkit_FOUND)
    if(NOT DEFINED ENV{CUDACXX})
        set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE}) # which need not be on the PATH
    endif()
    include(CheckLanguage)
    check_language(CUDA)
endif()
if(NOT CUDAToolkit_FOUND OR NOT CMAKE_CUDA_COMPILER)
    set(reason "no working nvcc of CUDA ${oldest_toolkit} or later was found")
    string(TOUPPER ${OCTET_CUDA} wanted)
    if(NOT wanted STREQUAL AUTO)
        message(FATAL_ERROR "OCTET_CUDA is ${OCTET_CUDA}, but ${reason}; set CUDAToolkit_ROOT")
    endif()
    message(STATUS "Building for the CPU only: ${reason}")
    return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES OFF CACHE STRING "Such as 89; OFF builds for every supported GPU")
endif()
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # it is linked below, and not into the tests' emulated programs

# Without fused multiply-adds a formula of num/ rounds as it does on the CPU. The host halves of
# octet's own kernels need nothing from the C++ library.
set(flags --fmad=false -Xcompiler=-fno-exceptions,-fno-threadsafe-statics)
if(OCTET_WERROR)
    list(APPEND flags --Werror=all-warnings)
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
    # The kernels differ only in having fp8 or not, so two passes of the slow front end serve all
    # cards. Newer ones compile the PTX when the program starts.
    set(with_fp8 compute_89,sm_89,sm_90)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
        string(APPEND with_fp8 ,sm_120)
    endif()
    set(octet_gencodes "-gencode=arch=compute_80,code=[sm_80,sm_86]"
                       "-gencode=arch=compute_89,code=[${with_fp8}]")
    list(APPEND flags ${octet_gencodes})
endif()

# The runtime is linked statically and the driver not at all, so the program starts anywhere.
add_library(octet_cuda_flags INTERFACE)
target_compile_options(octet_cuda_flags INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
target_link_libraries(octet_cuda_flags INTERFACE CUDA::cudart_static)
