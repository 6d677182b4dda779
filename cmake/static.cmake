# Links every library but the C library into the programs, so that they run where nothing can be
# installed. Use it as -DCMAKE_PROJECT_INCLUDE=cmake/static.cmake.
set(CMAKE_FIND_LIBRARY_SUFFIXES .a .so)
add_link_options(-static-libgcc "$<$<LINK_LANGUAGE:CXX,CUDA>:-static-libstdc++>")
