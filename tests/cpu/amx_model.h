// AMX in software, after the pseudocode of Intel's manual. It stops the program where the processor
// would fault, and also if a thread leaves a configuration loaded.
#pragma once

#include "num/bits.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MODEL_TILES = 8, MODEL_ROWS = 16, MODEL_ROW_BYTES = 64 };

typedef struct {
    int rows, row_bytes;
    uint32_t words[MODEL_ROWS][MODEL_ROW_BYTES / 4];
} ModelTile;

static _Thread_local ModelTile model_tiles[MODEL_TILES];
static _Atomic long model_multiplications;

static inline void model_require(bool holds, const char *rule) {
    if (!holds) {
        fprintf(stderr, "AMX: %s\n", rule);
        abort();
    }
}

static inline void model_release(void) {
    for (int tile = 0; tile < MODEL_TILES; tile++) {
        model_tiles[tile].rows = model_tiles[tile].row_bytes = 0;
    }
}

// Byte 0 is the palette, 16 to 47 the bytes in each tile's rows, and 48 to 63 its rows.
static inline void model_configure(const void *config) {
    uint8_t expected[64] = {1};
    const uint8_t *bytes = config;
    model_require(model_tiles[0].rows == 0, "the last configuration was not released");
    memset(model_tiles, 0, sizeof model_tiles);
    for (int tile = 0; tile < MODEL_TILES; tile++) {
        const int rows = model_tiles[tile].rows = expected[48 + tile] = bytes[48 + tile];
        const int width = model_tiles[tile].row_bytes = expected[16 + 2 * tile] =
            bytes[16 + 2 * tile];
        model_require(rows <= MODEL_ROWS && width <= MODEL_ROW_BYTES && (rows == 0) == (width == 0),
                      "a tile's size is not allowed");
    }
    model_require(memcmp(bytes, expected, sizeof expected) == 0, "a reserved byte is set");
}

static inline ModelTile *model_tile(int tile) {
    model_require(tile < MODEL_TILES && model_tiles[tile].rows > 0, "a tile is not configured");
    model_require(model_tiles[tile].row_bytes % 4 == 0, "a tile's rows are not whole words");
    return &model_tiles[tile];
}

static inline void model_zero(int number) {
    ModelTile *tile = model_tile(number);
    memset(tile->words, 0, sizeof tile->words);
}

static inline void model_load(int number, const void *data, int64_t stride) {
    model_require(data != NULL, "a null address");
    ModelTile *tile = model_tile(number);
    for (int row = 0; row < tile->rows; row++) {
        memcpy(tile->words[row], (const char *)data + row * stride, (size_t)tile->row_bytes);
    }
}

// The model has no caches for this load's hint to act on.
static inline void model_stream(int number, const void *data, int64_t stride) {
    model_load(number, data, stride);
}

static inline void model_store(int number, void *data, int64_t stride) {
    model_require(data != NULL, "a null address");
    const ModelTile *tile = model_tile(number);
    for (int row = 0; row < tile->rows; row++) {
        memcpy((char *)data + row * stride, tile->words[row], (size_t)tile->row_bytes);
    }
}

static inline float model_flushed(float value) {
    const uint32_t bits = float_to_bits(value);
    return float_from_bits((bits & 0x7f800000U) == 0 ? bits & 0x80000000U : bits);
}

// One row of sums. A product of two bf16 is exact in fp32, so no fused multiply-add is needed.
static inline void model_bf16_row(uint32_t *sums, const uint32_t *left, const ModelTile *right) {
    enum { COLS = MODEL_ROW_BYTES / 4 };
    float even[COLS] = {0};
    float odd[COLS] = {0};
    for (int k = 0; k < right->rows; k++) {
        const float low = model_flushed(float_from_bits(left[k] << 16));
        const float high = model_flushed(float_from_bits(left[k] & 0xffff0000U));
        for (int col = 0; col < COLS; col++) {
            const uint32_t word = right->words[k][col];
            even[col] = model_flushed(even[col] + low * model_flushed(float_from_bits(word << 16)));
            odd[col] =
                model_flushed(odd[col] + high * model_flushed(float_from_bits(word & 0xffff0000U)));
        }
    }
    for (int col = 0; col < COLS; col++) {
        const float old = model_flushed(float_from_bits(sums[col]));
        sums[col] = float_to_bits(model_flushed(old + model_flushed(even[col] + odd[col])));
    }
}

static inline void model_int8_row(uint32_t *restrict sums, const uint32_t *left,
                                  const ModelTile *right) {
    for (int k = 0; k < right->rows; k++) {
        for (int shift = 0; shift < 32; shift += 8) {
            const int32_t a = (int32_t)(left[k] << shift) >> 24;
            for (int col = 0; col < MODEL_ROW_BYTES / 4; col++) {
                sums[col] += (uint32_t)(a * ((int32_t)(right->words[k][col] << shift) >> 24));
            }
        }
    }
}

typedef void ModelRow(uint32_t *sums, const uint32_t *left, const ModelTile *right);

static inline void model_multiply(ModelRow *multiply_row, int sums, int left, int right) {
    ModelTile *c = model_tile(sums);
    const ModelTile *a = model_tile(left);
    const ModelTile *b = model_tile(right);
    model_require(sums != left && sums != right && left != right, "two operands are one tile");
    model_require(c->rows == a->rows && c->row_bytes == b->row_bytes && a->row_bytes == 4 * b->rows,
                  "the tiles' sizes do not agree");
    for (int row = 0; row < c->rows; row++) {
        multiply_row(c->words[row], a->words[row], b);
    }
    model_multiplications++;
}
