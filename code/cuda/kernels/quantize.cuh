// Scales a chunk and rounds it to 8 bits, as num/format.h does. The scale keeps every value within
// the format, so nothing has to saturate.
#pragma once

#include "cuda/kernels/chunk.cuh"
#include "num/scale.h"

// scale_for_peak, but a last place smaller where rounding would carry the peak past the format.
DEVICE Scale scale_within(Format format, float peak) {
    Scale scale = scale_for_peak(format, peak);
    const bool overshoots = fmaf(peak, scale.to_code, -format_traits(format).largest) > 0;
    scale.to_code = float_from_bits(float_to_bits(scale.to_code) - (overshoots ? 1 : 0));
    return scale;
}

// The lowest bytes of four words, as one.
DEVICE uint32_t lowest_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// What rounding leaves of one value: for int8 a float whose lowest byte is the code, and for fp8 a
// float that is still to be converted.
template <Format F> DEVICE float rounded_to_nearest(float value, float to_code) {
    return F == FORMAT_INT8 ? fmaf(value, to_code, 0x1.8p23F) : value * to_code;
}

template <Format F> DEVICE float rounded_with_dither(float value, float to_code, uint32_t noise) {
    if constexpr (F == FORMAT_INT8) {
        // The noise is the fraction of a float over 128, and gains half a last place.
        const float u = float_from_bits(0x43000000U + noise) - (128 - 0x1p-17F);
        return __fadd_rd(fmaf(value, to_code, u), 0x1.8p23F);
    } else {
        // With the format's own exponent bias, its subnormals are fp32's. So at any size the noise
        // is added to the same bits, which are then cut off.
        constexpr int CUT_BITS = F == FORMAT_E4M3 ? 20 : 21;
        constexpr float REBIAS = F == FORMAT_E4M3 ? 0x1p-120F : 0x1p-112F;
        const uint32_t bits = float_to_bits(__fmul_rz(value * to_code, REBIAS));
        const uint32_t raised = bits + ((2 * noise + 1) << (CUT_BITS - 17));
        return float_from_bits(raised >> CUT_BITS << CUT_BITS) * (1 / REBIAS);
    }
}

// A word of codes, from four results of those two.
template <Format F> DEVICE uint32_t word_of(float a, float b, float c, float d) {
    if constexpr (F == FORMAT_INT8) {
        return lowest_bytes(float_to_bits(a), float_to_bits(b), float_to_bits(c), float_to_bits(d));
    } else {
        return pack_pair_saturated<F>(a, b) | pack_pair_saturated<F>(c, d) << 16;
    }
}

// Rounds the chunk that starts at column `col`.
template <Format F>
DEVICE Chunk rounded(const Chunk &values, const Chunk &to_code, Noise noise, int col) {
    if (noise.on) {
        return chunk_of([&](int i) {
            const uint32_t draw = dither_noise(noise.row_key, (uint32_t)(col + i));
            return rounded_with_dither<F>(values.at[i], to_code.at[i], draw);
        });
    }
    return chunk_of([&](int i) { return rounded_to_nearest<F>(values.at[i], to_code.at[i]); });
}

template <Format F>
DEVICE Codes quantized(const Chunk &values, float to_code, Noise noise = {}, int col = 0) {
    const Chunk all = rounded<F>(values, chunk_of([&](int) { return to_code; }), noise, col);
    const float *at = all.at;
    return {{word_of<F>(at[0], at[1], at[2], at[3]), word_of<F>(at[4], at[5], at[6], at[7])}};
}

// Calls visit with a type whose `value` is an 8-bit format.
template <Format F> struct Constant { static constexpr Format value = F; };

template <typename Visit> DEVICE void with_8_bits(Format format, Visit visit) {
    switch (format) {
    case FORMAT_E4M3: visit(Constant<FORMAT_E4M3>{}); break;
    case FORMAT_E5M2: visit(Constant<FORMAT_E5M2>{}); break;
    default: visit(Constant<FORMAT_INT8>{}); break;
    }
}

// Writes a chunk of a row in any 8-bit format.
DEVICE void store_quantized(const Row &row, int col, const Chunk &values, float to_code,
                            Noise noise = {}) {
    if (col >= row.cols) {
        return;
    }
    with_8_bits(row.format, [&](auto format) {
        constexpr Format F = decltype(format)::value;
        const Codes codes = quantized<F>(values, to_code, noise, col);
        deposit<F>(row.data, row.cols, col, codes);
        if (row.tally != nullptr) {
            add_to_tally(row.tally, F, row.cols - col, values * to_code, decode<F>(codes));
        }
    });
}
