// Trains a small model on a text file, then continues a prompt with it.
//
//     octet_example TEXT RUN_FOLDER PROMPT
#include <octet.h>

#include <stdio.h>

static bool show_step(void *user, const OctetProgress *progress) {
    (void)user;
    if (progress->step % 20 == 0) {
        printf("step %lld of %lld: loss %.3f\n", (long long)progress->step,
               (long long)progress->steps, progress->loss);
    }
    return true;
}

static bool show_text(void *stream, const char *text, size_t size) {
    return fwrite(text, 1, size, stream) == size;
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
        fputs(prompt, stdout);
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
    OctetStatus status = train(argv[1], argv[2]);
    if (status == OCTET_OK) {
        status = continue_prompt(argv[2], argv[3]);
    }
    if (status != OCTET_OK) {
        fprintf(stderr, "%s\n", octet_error());
    }
    return (int)status;
}
