// Notes the Peaks (ops/peaks.h) of a gradient while it is written.
//
// Each block raises the columns' peaks for its own row. A maximum is the same in any order, and
// after the first few hundred rows a value seldom sets a record. So a block reads the peaks from
// the L2 cache, and needs an atomic only where it beats what it saw.
#pragma once

#include "cuda/kernels/walks.cuh"

// The columns' peaks so far, as a row for a walk to read. L1 would keep giving the first that it
// saw.
struct SeenPeaks {
    float *peaks;
    int cols;

    MEMBER Codes fetch(int col) const {
        if (col >= cols) {
            return {};
        }
        const uint4 low = __ldcg(reinterpret_cast<const uint4 *>(peaks + col));
        const uint4 high = __ldcg(reinterpret_cast<const uint4 *>(peaks + col) + 1);
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }

    MEMBER Chunk values(const Codes &codes, int /*col*/) const {
        return decode<FORMAT_FP32>(codes);
    }

    MEMBER Chunk load(int col) const {
        return values(fetch(col), col);
    }

    // Magnitudes order as their bits do.
    MEMBER void raise(int col, const Chunk &seen, const Chunk &gradient, float balance) const {
        uint32_t bits[CHUNK];
        bool sets_record = false;
        EACH_IN_CHUNK(i) {
            bits[i] = float_to_bits(fabsf(gradient.at[i]) * balance);
            sets_record |= bits[i] > float_to_bits(seen.at[i]);
        }
        if (sets_record && col < cols) {
            EACH_IN_CHUNK(i) {
                atomicMax(reinterpret_cast<uint32_t *>(peaks + col) + i, bits[i]);
            }
        }
    }
};

DEVICE Balance balance_of(const Peaks &peaks, int64_t row, float gradient_peak) {
    return balance_for_peaks(gradient_peak, peaks.input_rows[row] * peaks.input_unit);
}

// Notes a row's peak, and returns the factor that balances the row.
DEVICE float note_row_peak(const Peaks &peaks, int64_t row, float peak) {
    if (threadIdx.x == 0) {
        peaks.rows[row] = peak;
    }
    return balance_of(peaks, row, peak).gradient;
}

template <typename Walk, typename Values>
DEVICE void raise_columns(float *peaks, int cols, const Values &gradient, float balance) {
    const SeenPeaks columns = {peaks, cols};
    const auto seen = Walk::read(columns);
    Walk::sweep(cols, [&](Place place) {
        columns.raise(place.col, seen(place), gradient(place), balance);
    });
}

// For a row that the block has Written, in one part or in several side by side.
template <typename Walk, typename... Parts>
DEVICE void note_peaks(const Peaks &peaks, int64_t row, const Parts &...parts) {
    if (peaks.rows == nullptr) {
        return;
    }
    float own = 0;
    ((own = max_or_nan(own, parts.peak())), ...);
    const float balance = note_row_peak(peaks, row, block_peak(own));
    float *columns = peaks.columns;
    ((raise_columns<Walk>(columns, parts.row.cols(), parts, balance), columns += parts.row.cols()),
     ...);
}
