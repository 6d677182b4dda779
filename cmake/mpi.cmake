# Looks for MPI as OCTET_MPI says, and leaves the answer in MPI_C_FOUND.

if(OCTET_MPI STREQUAL "AUTO")
    find_package(MPI COMPONENTS C QUIET)
elseif(OCTET_MPI)
    find_package(MPI REQUIRED COMPONENTS C)
endif()
