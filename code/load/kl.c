#include "load/kl.h"

#include <math.h>

static double log_sum_exp(const float *logits, int64_t vocab) {
    double largest = logits[0];
    for (int64_t v = 1; v < vocab; v++) {
        largest = logits[v] > largest ? logits[v] : largest;
    }
    double sum = 0;
    for (int64_t v = 0; v < vocab; v++) {
        sum += exp(logits[v] - largest);
    }
    return largest + log(sum);
}

double mean_kl(const float *reference, const float *other, int64_t tokens, int64_t vocab) {
    double sum = 0;
    for (int64_t t = 0; t < tokens; t++, reference += vocab, other += vocab) {
        const double reference_total = log_sum_exp(reference, vocab);
        const double other_total = log_sum_exp(other, vocab);
        for (int64_t v = 0; v < vocab; v++) {
            const double log_p = reference[v] - reference_total;
            sum += exp(log_p) * (log_p - (other[v] - other_total));
        }
    }
    return sum < 0 ? 0 : sum / (double)tokens;
}
