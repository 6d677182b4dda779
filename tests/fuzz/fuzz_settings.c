// The input is a config file. What is accepted must be written so that it reads back the same.

#include "fuzz/fuzz.h"
#include "settings/config.h"

static Text printed(const Settings *settings) {
    char *bytes;
    size_t size;
    FILE *stream = open_memstream(&bytes, &size);
    REQUIRE(config_print(settings, false, stream) == STATUS_OK);
    fclose(stream);
    return (Text){bytes, size};
}

static void check_round_trip(const Settings *settings) {
    const Text first = printed(settings);
    put_file("written.cfg", &first, 1);
    Settings again;
    REQUIRE(settings_load("written.cfg", NULL, &again) == STATUS_OK);
    const Text second = printed(&again);
    REQUIRE(text_equal(first, second));
    settings_destroy(&again);
    free((void *)first.bytes);
    free((void *)second.bytes);
}

void fuzz(Text input) {
    put_file("input.cfg", &input, 1);
    Settings settings;
    if (accepted(settings_load("input.cfg", NULL, &settings))) {
        ModelShape shape;
        if (accepted(settings_shape(&settings, 256, &shape))) {
            accepted(settings_settle(&settings, &shape));
        }
        check_round_trip(&settings);
    }
    settings_destroy(&settings);
}
