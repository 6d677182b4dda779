// print_logits MODEL ID...: the fp32 logits after each id, as raw floats, for tests in Python.
#include <octet.h>

#include <stdio.h>
#include <stdlib.h>

static OctetStatus print_logits(OctetModel *model, char **arguments, size_t count) {
    const size_t vocab = octet_vocab_size(model);
    int32_t *ids = calloc(count, sizeof *ids);
    float *logits = calloc(vocab, sizeof *logits);
    OctetStatus status = ids != NULL && logits != NULL ? OCTET_OK : OCTET_FAILED;
    for (size_t i = 0; i < count && status == OCTET_OK; i++) {
        ids[i] = (int32_t)strtol(arguments[i], NULL, 10);
        status = octet_logits(model, ids, i + 1, logits);
        fwrite(logits, sizeof *logits, vocab, stdout);
    }
    free(ids);
    free(logits);
    return status;
}

int main(int argc, char **argv) {
    const char *const settings[] = {"precision.matmul=fp32", "precision.attention=fp32",
                                    "run.device=cpu", "run.threads=1", NULL};
    OctetModel *model = NULL;
    OctetStatus status = argc > 2 ? octet_open(argv[1], settings, &model) : OCTET_BAD_INPUT;
    if (status == OCTET_OK) {
        status = print_logits(model, argv + 2, (size_t)argc - 2);
    }
    if (status != OCTET_OK) {
        fprintf(stderr, "%s\n", octet_error());
    }
    octet_close(model);
    return (int)status;
}
