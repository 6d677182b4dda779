// A row of a tensor as a kernel's type, so that one source serves any format or a fixed one. Each
// reads as zero past its end, and is not written there.
#pragma once

#include "cuda/kernels/chunk.cuh"

#define MEMBER __device__ __forceinline__

// Any format, scales, alignment and width.
class AnyRow {
  public:
    MEMBER AnyRow(const Tensor &tensor, int64_t index) : row_(row_of(tensor, index)) {
    }

    MEMBER int cols() const {
        return row_.cols;
    }

    MEMBER AnyRow part(int first, int count) const {
        AnyRow view = *this;
        view.row_.data += first * format_bytes(row_.format);
        view.row_.col_scales += row_.col_scales != nullptr ? first : 0;
        view.row_.cols = count;
        return view;
    }

    // The row that lies so many further down in a tensor without row scales; empty unless it
    // exists.
    MEMBER AnyRow below(int rows, int64_t stride, bool exists) const {
        AnyRow view = *this;
        view.row_.data += rows * stride * format_bytes(row_.format);
        view.row_.cols = exists ? row_.cols : 0;
        return view;
    }

    MEMBER Chunk load(int col) const {
        return ::load(row_, col);
    }

    MEMBER void store(int col, const Chunk &values) const {
        ::store(row_, col, values);
    }

  private:
    Row row_;
};

// Floats without scales, at any alignment.
class FloatRow {
  public:
    MEMBER FloatRow(const float *floats, int cols)
        : data_(const_cast<float *>(floats)), cols_(cols) {
    }

    MEMBER FloatRow(const Tensor &tensor, int64_t index)
        : FloatRow(float_row(tensor, index), (int)tensor.cols) {
    }

    MEMBER int cols() const {
        return cols_;
    }

    MEMBER Chunk load(int col) const {
        return load_floats(data_, cols_, col);
    }

    MEMBER void store(int col, const Chunk &values) const {
        store_floats(data_, cols_, col, values);
    }

  private:
    float *data_;
    int cols_;
};

// One format, in whole chunks that start on a multiple of their size. If the last chunk reaches
// past the row, what it reads there is not zero, and it must not be written.
template <Format F, bool SCALED = false> class FixedRow {
  public:
    static constexpr int BYTES = F == FORMAT_FP32 || F == FORMAT_INT32  ? 4
                                 : F == FORMAT_BF16 || F == FORMAT_FP16 ? 2
                                                                        : 1;

    static bool is_aligned(const void *data) {
        return reinterpret_cast<uintptr_t>(data) % (CHUNK * BYTES) == 0;
    }

    // Whether a tensor's rows are of this type, but perhaps for their width. An 8-bit tensor's
    // scales are the kernel's business.
    static bool reads(const Tensor &tensor) {
        const bool scales_fit =
            SCALED ? tensor.row_scales != nullptr && tensor.col_scales != nullptr &&
                         FixedRow<FORMAT_FP32>::is_aligned(tensor.col_scales)
                   : (BYTES == 1 || tensor.row_scales == nullptr) && tensor.col_scales == nullptr;
        return tensor.format == F && scales_fit && is_aligned(tensor.data) &&
               tensor.stride % CHUNK == 0;
    }

    static bool takes(const Tensor &tensor) {
        return reads(tensor) && tensor.cols % CHUNK == 0 && tensor.tally == nullptr;
    }

    MEMBER FixedRow(const void *data, int cols)
        : data_(static_cast<char *>(const_cast<void *>(data))), cols_(cols) {
    }

    MEMBER FixedRow(const Tensor &tensor, int64_t index)
        : FixedRow(static_cast<char *>(tensor.data) + index * tensor.stride * BYTES,
                   tensor.data != nullptr && index < tensor.rows ? (int)tensor.cols : 0) {
        if constexpr (SCALED) {
            scale_ = tensor.row_scales[index];
            col_scales_ = tensor.col_scales;
        }
    }

    MEMBER int cols() const {
        return cols_;
    }

    MEMBER FixedRow part(int first, int count) const {
        FixedRow view = *this;
        view.data_ += first * BYTES;
        view.col_scales_ += SCALED ? first : 0;
        view.cols_ = count;
        return view;
    }

    MEMBER FixedRow below(int rows, int64_t stride, bool exists) const {
        return FixedRow(data_ + rows * stride * BYTES, exists ? cols_ : 0);
    }

    // A load in two steps, so that many can be under way before the first is waited for.
    MEMBER Codes fetch(int col) const {
        Codes codes = {};
        if (col < cols_) {
            each_vector(col, [&](auto *vector, int word) { copy(codes.words + word, *vector); });
        }
        return codes;
    }

    MEMBER Chunk values(const Codes &codes, int col) const {
        if constexpr (SCALED) {
            return decode<F>(codes) * scale_ * FixedRow<FORMAT_FP32>(col_scales_, cols_).load(col);
        } else {
            return decode<F>(codes);
        }
    }

    MEMBER Chunk load(int col) const {
        return values(fetch(col), col);
    }

    // And a store. As on a CPU, a value past bf16's largest becomes infinite.
    static MEMBER Codes codes_of(const Chunk &values) {
        if constexpr (F == FORMAT_BF16) {
            Codes codes = {};
#pragma unroll
            for (int i = 0; i < CHUNK; i += 2) {
                codes.words[i / 2] = pack_bf16_overflowing(values.at[i], values.at[i + 1]);
            }
            return codes;
        } else {
            return encode<F>(values, {}, 0);
        }
    }

    MEMBER void deposit(int col, const Codes &codes) const {
        if (col < cols_) {
            each_vector(col, [&](auto *vector, int word) { copy(*vector, codes.words + word); });
        }
    }

    MEMBER void store(int col, const Chunk &values) const {
        deposit(col, codes_of(values));
    }

  private:
    char *data_;
    int cols_;
    float scale_ = 1;
    const float *col_scales_ = nullptr;

    // Calls visit(vector, its first word) for the one or two accesses that a chunk takes.
    template <typename Visit> MEMBER void each_vector(int col, Visit visit) const {
        char *address = data_ + (int64_t)col * BYTES;
        if constexpr (BYTES == 1) {
            visit(reinterpret_cast<uint2 *>(address), 0);
        } else {
            visit(reinterpret_cast<uint4 *>(address), 0);
        }
        if constexpr (BYTES == 4) {
            visit(reinterpret_cast<uint4 *>(address) + 1, 4);
        }
    }

    static MEMBER void copy(uint32_t *words, const uint2 vector) {
        words[0] = vector.x, words[1] = vector.y;
    }

    static MEMBER void copy(uint32_t *words, const uint4 vector) {
        words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    }

    static MEMBER void copy(uint2 &vector, const uint32_t *words) {
        vector = uint2{words[0], words[1]};
    }

    static MEMBER void copy(uint4 &vector, const uint32_t *words) {
        vector = uint4{words[0], words[1], words[2], words[3]};
    }
};

using Bf16Row = FixedRow<FORMAT_BF16>;
using Fp32Row = FixedRow<FORMAT_FP32>;
using Int8Row = FixedRow<FORMAT_INT8>;
using E4m3Row = FixedRow<FORMAT_E4M3>;

// For a kernel that applies the rows' scales itself.
NUM_INLINE Tensor without_scales(Tensor tensor) {
    tensor.row_scales = nullptr;
    return tensor;
}

// From the chunk that holds that column. An index would take the chunk out of its registers.
DEVICE float value_at(int col, const Chunk &around) {
    float value = 0;
    EACH_IN_CHUNK(i) {
        value = (col & (CHUNK - 1)) == i ? around.at[i] : value;
    }
    return value;
}

// The chunk that starts at `col`, with `filler` from column `cols` on.
DEVICE Chunk filled_from(int cols, int col, const Chunk &values, float filler) {
    return chunk_of([&](int i) { return col + i < cols ? values.at[i] : filler; });
}
