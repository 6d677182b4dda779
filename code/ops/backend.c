#include "ops/backend.h"

Status backend_resolve_precision(const Backend *backend, PrecisionChoice *choice,
                                 Precision *precision) {
    if (choice->matmul == PRECISION_AUTO) {
        choice->matmul = (int)backend->default_matmul;
    }
    if (choice->attention == PRECISION_AUTO) {
        choice->attention = (int)backend->default_attention;
    }
    TRY(precision_resolve(choice, precision));
    return backend->ops->check_precision(backend, precision);
}
