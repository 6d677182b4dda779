#include "cpu/system_file.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static size_t number_at(const char *text, int index) {
    char *end;
    const size_t value = strtoull(text, &end, 10);
    if (end == text) {
        return SIZE_MAX;
    }
    return index == 0 ? value : number_at(end, index - 1);
}

size_t system_number(const char *path, const char *label, int index) {
    size_t number = SIZE_MAX;
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return number;
    }
    char line[128];
    while (number == SIZE_MAX && fgets(line, sizeof line, file) != NULL) {
        if (strncmp(line, label, strlen(label)) == 0) {
            number = number_at(line + strlen(label), index);
        }
    }
    fclose(file);
    return number;
}
