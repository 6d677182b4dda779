# `cpack` in the build folder makes octet_VERSION_ARCH.deb, which holds what install.cmake installs.

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "the octet authors" CACHE STRING "The package's Maintainer field")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
"octet trains language models in int8 or fp8, measures what each number format
costs in precision, and exports models to transformers and llama.cpp. This
package holds the program, the C library and the manual.")
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")

# Whatever the umask of the one who builds it.
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
file(CONFIGURE OUTPUT package_modes.cmake @ONLY CONTENT
    "execute_process(COMMAND chmod -R go=u-w \"\${CPACK_TEMPORARY_DIRECTORY}\")\n")
set(CPACK_PRE_BUILD_SCRIPTS ${PROJECT_BINARY_DIR}/package_modes.cmake)

# Depends follows from the libraries that the programs link. NVIDIA's are not among them:
# they are loaded only when they are needed.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
if(OCTET_LIBCURL)
    set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
endif()
if(TARGET octet_cuda)
    set(nvidias libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
    list(APPEND suggestions "${nvidias} | libcublaslt${CUDAToolkit_VERSION_MAJOR}" libnccl2)
endif()
if(TARGET octet_sdpa)
    list(APPEND suggestions libcudnn9-cuda-${CUDAToolkit_VERSION_MAJOR})
endif()
if(MPI_C_FOUND)
    list(APPEND suggestions mpi-default-bin)
endif()
list(JOIN suggestions ", " CPACK_DEBIAN_PACKAGE_SUGGESTS)

include(CPack)
