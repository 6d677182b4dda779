// NVIDIA's shared libraries, which stay loaded until the program ends.
#pragma once

#include <stdbool.h>

// The loader's own search comes first, and then the toolkit that built the program. NULL if absent.
void *library_open(const char *name);

// NULL unless the program has loaded it already.
void *library_if_loaded(const char *name);

// Sets a pointer to a function. False if the library lacks it.
bool library_find(void *library, const char *name, void *function_pointer);
