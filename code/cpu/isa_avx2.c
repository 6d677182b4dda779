// AVX2 with FMA.
#define VECTOR_LANES 8
#include "cpu/packing.h"

#include <immintrin.h>

enum { TILE_VECTORS = 2, BLOCK_WORDS = 256 };
// The 8-bit multiplier, vpmaddubsw, saturates its 16-bit pair sums. Working round that takes as
// many instructions for each term as vpmaddwd does on 16-bit operands.
#define INT8_PACKING PACKING_INT8_AS_INT16
#define BF16_PACKING PACKING_FP32

ALWAYS_INLINE Words multiply_add(Packing packing, Words sums, Words a, Words b) {
    if (packing == PACKING_FP32) {
        return (Words)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)sums);
    }
    sums += (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    // Finishing each sum before the next product keeps the tile within the 16 registers.
    __asm__ volatile("" : "+x"(sums));
    return sums;
}

ALWAYS_INLINE Words widen(Packing packing, const HalfWord *halves) {
    const __m128i narrow = _mm_loadu_si128((const __m128i *)halves);
    return packing == PACKING_FP32 ? (Words)_mm256_cvtepu16_epi32(narrow) << 16
                                   : (Words)_mm256_cvtepi8_epi16(narrow);
}

#include "cpu/kernels/all.h"

const InstructionSet isa_avx2 = {"avx2", &operations, FORMAT_FP32};
