add_library(octet_device STATIC device.c)
target_link_libraries(octet_device PUBLIC octet_core PRIVATE octet_warnings)
