// The instructions of AMX that are used. Tiles are named by their numbers, 0 to 7.
//
// gcc's own intrinsics do not tell it which memory they read, so it may drop or delay the stores
// before them. These do. Tests on other processors supply them in software.
#pragma once

#include <stdint.h>

typedef struct {
    _Alignas(64) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileConfig;

#ifndef OCTET_SOFTWARE_INTRINSICS
#define AMX_CONFIGURE(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#define AMX_RELEASE() __asm__ volatile("tilerelease")
#define AMX_ZERO(tile) __asm__ volatile("tilezero %tmm" #tile)

// The stride is in bytes.
#define AMX_LOAD(tile, data, stride)                                                               \
    __asm__ volatile("tileloadd (%0,%1), %%tmm" #tile : : "r"(data), "r"(stride) : "memory")
#define AMX_STREAM(tile, data, stride) /* a load that leaves the L1 cache to other data */         \
    __asm__ volatile("tileloaddt1 (%0,%1), %%tmm" #tile : : "r"(data), "r"(stride) : "memory")
#define AMX_STORE(tile, data, stride)                                                              \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1)" : : "r"(data), "r"(stride) : "memory")

// sums[16][16] += left[16][16 words] * right[16 words][16]
#define AMX_INT8(sums, left, right)                                                                \
    __asm__ volatile("tdpbssd %tmm" #right ", %tmm" #left ", %tmm" #sums)
#define AMX_BF16(sums, left, right)                                                                \
    __asm__ volatile("tdpbf16ps %tmm" #right ", %tmm" #left ", %tmm" #sums)
#endif
