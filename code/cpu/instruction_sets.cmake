# Each isa_*.c compiles all the kernels for one instruction set. Only these files get its flags, so
# the program starts on any processor.
set(avx2 -mavx2 -mfma -mtune=haswell)
set(avx_vnni ${avx2} -mavxvnni)
set(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
    -mtune=icelake-server -mprefer-vector-width=512)
set(avx512_bf16 ${avx512} -mavx512bf16)

foreach(isa avx2 avx_vnni avx512 avx512_bf16)
    if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
        set_source_files_properties(cpu/isa_${isa}.c PROPERTIES COMPILE_OPTIONS "${${isa}}")
    else()
        set_source_files_properties(cpu/isa_${isa}.c PROPERTIES HEADER_FILE_ONLY ON)
    endif()
endforeach()
