# Looks for the headers of cuDNN and of its front end, which scripts/setup fetches. With both, the
# target octet_sdpa exists. The library itself is loaded at run time.

option(OCTET_CUDNN "Let a CUDA build use cuDNN's attention, if its headers are found" ON)
if(NOT OCTET_CUDNN OR NOT TARGET octet_cuda_flags)
    return()
endif()

find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV CUDNN_ROOT
    PATH_SUFFIXES include)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend/utils/cuda_graph_retention.h
    PATHS ${venv}/cudnn-frontend/include NO_DEFAULT_PATH)
if(NOT CUDNN_INCLUDE_DIR)
    message(STATUS "Building without cuDNN: cudnn_graph.h was not found; set CUDNN_INCLUDE_DIR")
    return()
elseif(NOT CUDNN_FRONTEND_INCLUDE_DIR)
    message(STATUS "Building without cuDNN: its front end was not found; run scripts/setup")
    return()
endif()

enable_language(CXX)
file(REAL_PATH ${CUDNN_FRONTEND_INCLUDE_DIR} front_end)
set(source ${PROJECT_SOURCE_DIR}/code/cuda/cudnn/sdpa.cu)
set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
add_library(octet_sdpa OBJECT ${source})
set_target_properties(octet_sdpa PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_include_directories(octet_sdpa PRIVATE ${PROJECT_SOURCE_DIR}/code)
target_include_directories(octet_sdpa SYSTEM PUBLIC
    ${CUDNN_INCLUDE_DIR} ${front_end} ${CUDAToolkit_INCLUDE_DIRS})
# A step's graph replays what this code enqueues, so optimising it would only slow the build.
target_compile_options(octet_sdpa PRIVATE -O0 -Wall -Wextra $<$<BOOL:${OCTET_WERROR}>:-Werror>)
# The front end's messages name its files, and a package must not name the builder's folders.
target_compile_options(octet_sdpa PRIVATE -fmacro-prefix-map=${front_end}/=)
