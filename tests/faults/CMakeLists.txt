add_executable(octet-faulty faults.c)
# Its allocators are called before a sanitizer is ready.
target_compile_options(octet-faulty PRIVATE -fno-sanitize=all)
target_link_libraries(octet-faulty PRIVATE octet_cli octet_device)
foreach(name main write fflush open fopen mkdir remove fsync rename renameat2 flock statvfs
        clock_gettime time mmap)
    target_link_options(octet-faulty PRIVATE LINKER:--wrap=${name})
endforeach()
set_target_properties(octet-faulty PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

target_link_libraries(test_faults_locale PRIVATE octet_library)

# For scripts/races, which builds with ThreadSanitizer.
add_executable(planted_race EXCLUDE_FROM_ALL planted_race.c)
target_link_libraries(planted_race PRIVATE octet_libraries)
