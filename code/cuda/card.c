#include "cuda/card.h"

#include "cuda/backend.h"

#include <cuda_runtime_api.h>
#include <stdio.h>

enum { OLDEST_CAPABILITY = 80, FIRST_FP8_CAPABILITY = 89 };

static Status explain_absence(cudaError_t error) {
    int driver = 0; // 1000 * major + 10 * minor of the newest CUDA that it runs
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
        return BAD_INPUT("no NVIDIA driver is installed");
    }
    if (error == cudaErrorInsufficientDriver) {
        return BAD_INPUT("the NVIDIA driver runs CUDA %d.%d, and octet was built with CUDA %d.%d; "
                         "update the driver, or build with an older toolkit",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                         CUDART_VERSION % 1000 / 10);
    }
    return BAD_INPUT("the NVIDIA driver offers no GPU: %s", cudaGetErrorString(error));
}

int cuda_count(void) {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

Status card_select(int index, Card *card) {
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        return explain_absence(error);
    }
    if (index >= count) {
        return BAD_INPUT("there is no GPU %d: the last one here is cuda:%d", index, count - 1);
    }
    struct cudaDeviceProp properties;
    error = cudaGetDeviceProperties(&properties, index);
    if (error == cudaSuccess) {
        error = cudaSetDevice(index);
    }
    if (error != cudaSuccess) {
        return FAILED("cannot use GPU %d: %s", index, cudaGetErrorString(error));
    }
    *card = (Card){
        .index = index,
        .capability = 10 * properties.major + properties.minor,
        .memory_bytes = properties.totalGlobalMem,
    };
    snprintf(card->name, sizeof card->name, "%.*s", (int)sizeof card->name - 1, properties.name);
    memcpy(card->uuid, properties.uuid.bytes, sizeof card->uuid);
    if (card->capability < OLDEST_CAPABILITY) {
        return BAD_INPUT("the %s has compute capability %d.%d, and octet needs 8.0 or later",
                         card->name, properties.major, properties.minor);
    }
    return STATUS_OK;
}

static Status check_format(const Card *card, const char *key, Format format, const char *others) {
    if (format == FORMAT_E4M3 && card->capability < FIRST_FP8_CAPABILITY) {
        return BAD_INPUT("precision.%s = fp8 needs compute capability 8.9 or later, and the %s has "
                         "%d.%d; it can run %s",
                         key, card->name, card->capability / 10, card->capability % 10, others);
    }
    return STATUS_OK;
}

Status card_check_precision(const Card *card, const Precision *precision) {
    TRY(check_format(card, "matmul", precision->linear.matmul, "int8, fp16, bf16 or fp32"));
    TRY(check_format(card, "head", precision->head.matmul, "int8, fp16, bf16 or fp32"));
    return check_format(card, "attention", precision->attention, "fp16, bf16 or fp32");
}

// int8 is the more precise of the 8-bit formats, and NVIDIA rates it no slower than fp8 except on
// some cards of capability 10.x.
Format card_default_matmul(const Card *card) {
    return card->capability / 10 == 10 ? FORMAT_E4M3 : FORMAT_INT8;
}

// Attention is built on mma.sync, which reaches the fp8 units on these cards alone.
Format card_default_attention(const Card *card) {
    const bool native_fp8 = card->capability == FIRST_FP8_CAPABILITY || card->capability / 10 == 12;
    return native_fp8 ? FORMAT_E4M3 : FORMAT_BF16;
}
