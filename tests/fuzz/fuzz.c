#include "fuzz/fuzz.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    error_set("%s", "");
    fuzz((Text){(const char *)data, size});
    return 0;
}

Text take_part(Text *input) {
    const Text part = text_slice(*input, 0, strnlen(input->bytes, input->size));
    *input = text_slice(*input, part.size + (part.size < input->size), input->size);
    return part;
}

void put_file(const char *path, const Text *pieces, int count) {
    unlink(path);
    const int descriptor = open(path, O_WRONLY | O_CREAT, 0666);
    for (int i = 0; i < count; i++) {
        REQUIRE(write(descriptor, pieces[i].bytes, pieces[i].size) == (ssize_t)pieces[i].size);
    }
    REQUIRE(close(descriptor) == 0);
}

bool accepted(Status status) {
    REQUIRE(status == STATUS_OK || (status == STATUS_BAD_INPUT && error_message()[0] != '\0'));
    return status == STATUS_OK;
}

void fail(const char *condition) {
    fprintf(stderr, "failed: %s\nlast error: %s\n", condition, error_message());
    abort();
}
