add_library(octet_device STATIC device.c)
target_link_libraries(octet_device PUBLIC octet_core PRIVATE octet_warnings)

if(TARGET octet_cuda)
    target_link_libraries(octet_device PRIVATE octet_cuda)
else()
    target_sources(octet_device PRIVATE without_cuda.c)
endif()
