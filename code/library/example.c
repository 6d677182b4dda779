// Trains a small model on a text file, then continues a prompt with it.
//
//     octet_example TEXT RUN_FOLDER PROMPT
#include <octet.h>

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wctype.h>

static bool show_step(void *user, const OctetProgress *progress) {
    (void)user;
    if (progress->step % 20 == 0) {
        printf("step %lld of %lld: loss %.3f\n", (long long)progress->step,
               (long long)progress->steps, progress->loss);
    }
    return true;
}

// A model can write anything, and a terminal would obey the control characters.
static bool show_text(void *stream, const char *text, size_t size) {
    for (const char *end = text + size; text < end;) {
        wchar_t character;
        const int length = mbtowc(&character, text, (size_t)(end - text));
        const bool is_text =
            length > 0 && (!iswcntrl((wint_t)character) || *text == '\n' || *text == '\t');
        fprintf(stream, "%.*s", is_text ? length : 1, is_text ? text : "?");
        text += length > 0 ? length : 1;
    }
    return !ferror(stream);
}

static OctetStatus train(const char *text, const char *folder) {
    char data[FILENAME_MAX + 16];
    char dir[FILENAME_MAX + 16];
    snprintf(data, sizeof data, "data.train=%s", text);
    snprintf(dir, sizeof dir, "run.dir=%s", folder);
    const char *const settings[] = {
        data, dir, "model.dims=e128h1d2w32", "train.batch=4", "train.length=32", "train.steps=60",
        NULL,
    };
    return octet_train(NULL, settings, true, show_step, NULL);
}

static OctetStatus continue_prompt(const char *folder, const char *prompt) {
    OctetModel *model;
    OctetStatus status = octet_open(folder, NULL, &model);
    if (status == OCTET_OK) {
        const OctetSampling sampling = {.most_tokens = 80, .temperature = 0.5, .seed = 1};
        show_text(stdout, prompt, strlen(prompt));
        status = octet_generate(model, prompt, &sampling, show_text, stdout);
        putchar('\n');
    }
    octet_close(model);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s TEXT RUN_FOLDER PROMPT\n", argv[0]);
        return OCTET_BAD_INPUT;
    }
    setlocale(LC_CTYPE, "C.UTF-8");
    OctetStatus status = train(argv[1], argv[2]);
    if (status == OCTET_OK) {
        status = continue_prompt(argv[2], argv[3]);
    }
    if (status != OCTET_OK) {
        show_text(stderr, octet_error(), strlen(octet_error()));
        fputc('\n', stderr);
    }
    return (int)status;
}
