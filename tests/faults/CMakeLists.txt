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

# scripts/races builds with ThreadSanitizer. The portable kernels stand in for all the others, which
# are the same loops.
add_executable(planted_race EXCLUDE_FROM_ALL planted_race.c)
target_link_libraries(planted_race PRIVATE octet_libraries)
if(OCTET_RACES)
    foreach(isa avx2 avx_vnni avx512 avx512_bf16)
        set_source_files_properties(${PROJECT_SOURCE_DIR}/code/cpu/isa_${isa}.c
            TARGET_DIRECTORY octet_core PROPERTIES HEADER_FILE_ONLY ON)
        target_link_options(octet PRIVATE LINKER:--defsym=isa_${isa}=isa_portable)
    endforeach()
    target_link_options(octet PRIVATE LINKER:--undefined=isa_portable)
endif()
