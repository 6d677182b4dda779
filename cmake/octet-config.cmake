include(${CMAKE_CURRENT_LIST_DIR}/octet-targets.cmake)
