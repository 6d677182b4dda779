// What the fuzz targets share. Each fuzz_NAME.c feeds one parser, and NAME/ holds its seeds and
// every input that ever broke it. scripts/fuzz builds and runs them.
#pragma once

#include "base/text.h"

// Each target defines this. It works in an empty folder of its own.
void fuzz(Text input);

// An input may stand for several files, with zero bytes between them. Cuts off the first.
Text take_part(Text *input);

// Makes a file of the pieces, without the cost of a sync.
void put_file(const char *path, const Text *pieces, int count);

// Whether a call succeeded. A refusal must be for bad input, and say why.
bool accepted(Status status);

#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition))

_Noreturn void fail(const char *condition);
