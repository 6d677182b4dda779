#include "train/safe_formats.h"

#include "base/log.h"
#include "base/memory.h"
#include "train/kl.h"
#include "train/rehearsal.h"

#include <stdio.h>

enum { MOST_CANDIDATES = 5 };

typedef struct {
    PrecisionChoice items[MOST_CANDIDATES];
    int count;
} Candidates;

bool safe_formats_rotate(const SavedModel *saved, const PrecisionChoice *choice) {
    if (choice->rotate != PRECISION_AUTO) {
        return choice->rotate;
    }
    return !choice->one_scale && !saved->knows_plain_int8 &&
           !architecture_of(saved->shape.arch)->bounded_inputs;
}

// Fills in what `choice` leaves open, and refuses what the device cannot run. Attention is as wide
// as a matmul in fp16 or fp32 that was not the user's choice, and is never fp8 unasked.
static Status complete(const SavedModel *saved, const Backend *backend, Format matmul, bool rotate,
                       PrecisionChoice *choice) {
    const bool widened =
        choice->matmul == PRECISION_AUTO && matmul != FORMAT_BF16 && !format_is_scaled(matmul);
    const Format usual =
        format_is_scaled(backend->default_attention) ? FORMAT_BF16 : backend->default_attention;
    if (choice->attention == PRECISION_AUTO) {
        choice->attention = (int)(widened ? matmul : usual);
    }
    choice->matmul = (int)matmul;
    if (precision_has_int8(choice)) {
        choice->rotate = rotate;
    }
    Precision precision;
    return model_resolve_precision(backend, saved->shape.arch, choice, &precision);
}

// From the fastest to the widest. A 16-bit format that the device only emulates is no faster than
// fp32, and the user's other settings may rule some out.
static Status list_candidates(const SavedModel *saved, const Backend *backend,
                              const PrecisionChoice *given, Candidates *candidates) {
    const bool rotate = safe_formats_rotate(saved, given);
    const struct {
        Format matmul;
        bool rotate, worth_trying;
    } ladder[MOST_CANDIDATES] = {
        {FORMAT_INT8, false, !rotate},
        {FORMAT_INT8, true, rotate || given->rotate == PRECISION_AUTO},
        {FORMAT_BF16, rotate, backend->ops->is_native(backend, FORMAT_BF16)},
        {FORMAT_FP16, rotate, backend->ops->is_native(backend, FORMAT_FP16)},
        {FORMAT_FP32, rotate, true},
    };
    Status status = STATUS_OK;
    for (int i = 0; i < MOST_CANDIDATES; i++) {
        PrecisionChoice *candidate = &candidates->items[candidates->count];
        *candidate = *given;
        if (ladder[i].worth_trying) {
            status = complete(saved, backend, ladder[i].matmul, ladder[i].rotate, candidate);
            candidates->count += status == STATUS_OK;
        }
    }
    return candidates->count > 0 ? STATUS_OK : status;
}

static const char *name_of(const PrecisionChoice *choice) {
    if (choice->matmul != FORMAT_INT8) {
        return arithmetic_name((Format)choice->matmul);
    }
    return choice->rotate == true ? "rotated int8" : "plain int8";
}

static Status climb(Rehearsal *rehearsal, const Page *given, PrecisionChoice *choice) {
    const SavedModel *saved = rehearsal->saved;
    Candidates candidates = {0};
    TRY(list_candidates(saved, rehearsal->backend, choice, &candidates));
    Page page = *given;
    if (!page_is_full(given)) {
        Page unused;
        TRY(pages_of_prose(saved->tokenizer, saved->shape.vocab, &unused, &page));
    }
    char tried[MOST_CANDIDATES * 48] = "";
    double kl = INFINITY;
    int index = 0;
    for (; index < candidates.count && !kl_is_safe(kl); index++) {
        *choice = candidates.items[index];
        TRY(rehearsal_kl(rehearsal, &page, choice, &kl));
        const size_t used = strlen(tried);
        snprintf(tried + used, sizeof tried - used, "%s%.2g in %s", used > 0 ? ", " : "", kl,
                 name_of(choice));
    }
    char outcome[96] = "";
    if (index > 1 || !kl_is_safe(kl)) {
        snprintf(outcome, sizeof outcome, "; the limit is %g, %s %s is used", MOST_SAFE_KL,
                 kl_is_safe(kl) ? "so" : "but for want of a wider format", name_of(choice));
    }
    log_line("checked on %s, the KL from fp32 is %s%s",
             page_is_full(given) ? "your text" : "built-in prose", tried, outcome);
    return STATUS_OK;
}

Status safe_formats_assume(const SavedModel *saved, const Backend *backend,
                           PrecisionChoice *choice) {
    if (choice->matmul != PRECISION_AUTO) {
        return complete(saved, backend, (Format)choice->matmul, safe_formats_rotate(saved, choice),
                        choice);
    }
    Candidates candidates = {0};
    TRY(list_candidates(saved, backend, choice, &candidates));
    *choice = candidates.items[0];
    return STATUS_OK;
}

Status safe_formats_choose(SavedModel *saved, Backend *backend, const Page *page,
                           PrecisionChoice *choice) {
    Rehearsal rehearsal = {.saved = saved, .backend = backend};
    Status status = choice->matmul == PRECISION_AUTO ? climb(&rehearsal, page, choice)
                                                     : safe_formats_assume(saved, backend, choice);
    if (status == STATUS_OK && precision_has_int8(choice) && choice->rotate == true) {
        status = rehearsal_find_outliers(&rehearsal);
    }
    rehearsal_close(&rehearsal);
    return status;
}
