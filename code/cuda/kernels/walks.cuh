// A row kernel is a template over a *walk*, which is how its block goes along a row. General takes
// anything, and reads or computes a chunk again whenever it is asked for. Hot takes the usual
// recipes, knows their formats, and keeps the whole row in registers. Each has
//
//     Kept, Floats, Product    types of row: between operations; fp32; a linear layer's result
//     TALLIES                  whether a tensor may have a tally
//     narrow(wanted)           whether element-wise arithmetic is bf16
//     launch                   a block for each row
//     sweep(cols, visit)       calls visit(place) for a thread's chunks, with its whole warp
//     read(row)                gives a function from a place to that chunk of the row
//     hold(cols, compute)      the same, for compute(place)
//     spans(cols, visit)       cuts a row into parts that `read` can hold: visit(first, count)
//     with_8_bits              as in quantize.cuh, for the formats that the walk writes
//     write(out, peak, visit)  calls visit(store), which writes the block's row of `out` in any
//                              format with store(col, chunk); peak() gives the thread's, if asked
//     write_row                as in row_block.cuh, with places for columns
//     Written<Row>             writes a row, and gives back its rounded chunks and their peak
//
// A kernel overwrites what it has read only in the last sweep that uses it.
#pragma once

#include "cuda/kernels/row_block.cuh"
#include "cuda/kernels/rows.cuh"

#include <initializer_list>

// Which of a thread's chunks this is, and its first column.
struct Place {
    int slot, col;
};

// The peak of this thread's chunks.
template <typename Walk, typename Values> DEVICE float own_peak(int cols, const Values &values) {
    float peak = 0;
    Walk::sweep(cols, [&](Place place) { peak = chunk_peak(peak, values(place)); });
    return peak;
}

struct General {
    using Kept = AnyRow;
    using Floats = FloatRow;
    using Product = AnyRow;
    static constexpr bool TALLIES = true;

    static MEMBER bool narrow(bool wanted) {
        return wanted;
    }

    template <typename... Arguments> static void launch(const Arguments &...arguments) {
        launch_rows(arguments...);
    }

    template <typename Visit> static MEMBER void sweep(int cols, Visit visit) {
        ::sweep(cols, [&](int col) { visit(Place{0, col}); });
    }

    template <typename R> static MEMBER auto read(const R &row) {
        return [=](Place place) { return row.load(place.col); };
    }

    template <typename Compute> static MEMBER Compute hold(int /*cols*/, Compute compute) {
        return compute;
    }

    template <typename Visit> static MEMBER void spans(int cols, Visit visit) {
        visit(0, cols);
    }

    template <typename Visit> static MEMBER void with_8_bits(Format format, Visit visit) {
        ::with_8_bits(format, visit);
    }

    template <typename Peak, typename Visit>
    static MEMBER void write(const Tensor &out, Peak peak, Visit visit) {
        const Row row = row_of(out, blockIdx.x);
        const bool scaled = format_is_scaled(out.format);
        const Scale scale = scale_within(out.format, scaled ? block_peak(peak()) : 0);
        visit([&](int col, const Chunk &values) {
            scaled ? store_quantized(row, col, values, scale.to_code) : store(row, col, values);
        });
        if (scaled && threadIdx.x == 0) {
            out.row_scales[blockIdx.x] = scale.to_value;
        }
    }

    template <typename Produce> static MEMBER void write_row(const Tensor &out, Produce produce) {
        ::write_row(out, [&](int col, bool last) { return produce(Place{0, col}, last); });
    }

    template <typename R> struct Written {
        R row;

        MEMBER void put(Place place, const Chunk &values) {
            row.store(place.col, values);
        }

        MEMBER Chunk operator()(Place place) const {
            return row.load(place.col);
        }

        // Of this thread's chunks.
        MEMBER float peak() const {
            return own_peak<General>(row.cols(), *this);
        }
    };
};

// The usual widths, such as 1280, 8960 and 10240, then fill their warps.
constexpr int HOT_SLOTS = 5;
constexpr int HOT_WARP_COLS = HOT_SLOTS * WARP_COLS;
constexpr int MAX_HOT_COLS = MAX_ROW_THREADS * HOT_SLOTS * CHUNK;

#define EACH_SLOT(slot) _Pragma("unroll") for (int slot = 0; (slot) < HOT_SLOTS; (slot)++)

template <typename ProductRow> struct Hot {
    using Kept = Bf16Row;
    using Floats = Fp32Row;
    using Product = ProductRow;
    static constexpr bool TALLIES = false;

    static MEMBER bool narrow(bool /*wanted*/) {
        return false;
    }

    template <typename Kernel, typename... Arguments>
    static void launch(Kernel kernel, Backend *backend, int64_t rows, int64_t cols,
                       const Arguments &...arguments) {
        if (rows > 0 && cols > 0) {
            const int64_t warps = ceil_div(cols, ceil_div(cols, MAX_HOT_COLS) * HOT_WARP_COLS);
            ::launch(kernel,
                     {(unsigned)rows, (unsigned)warps * WARP_LANES, 0, cuda_stream(backend)},
                     arguments...);
        }
    }

    // A warp's slots are neighbours, so their addresses differ by constants.
    static MEMBER Place place_of(int slot) {
        const unsigned lane = threadIdx.x % WARP_LANES;
        return {slot, (int)((threadIdx.x - lane) * HOT_SLOTS + lane) * CHUNK + slot * WARP_COLS};
    }

    // The shuffle shows the compiler that a warp's lanes skip the same slots.
    template <typename Visit> static MEMBER void sweep(int cols, Visit visit) {
        const int warp_cols = __shfl_sync(ALL_LANES, cols - place_of(0).col, 0);
        EACH_SLOT(slot) {
            if (slot * WARP_COLS < warp_cols) {
                visit(place_of(slot));
            }
        }
    }

    template <typename R> struct Fetched {
        R row;
        Codes codes[HOT_SLOTS];

        MEMBER Chunk operator()(Place place) const {
            return row.values(codes[place.slot], place.col);
        }
    };

    template <typename R> static MEMBER Fetched<R> read(const R &row) {
        Fetched<R> fetched = {row, {}};
        EACH_SLOT(slot) {
            fetched.codes[slot] = row.fetch(place_of(slot).col);
        }
        return fetched;
    }

    struct Held {
        Chunk chunks[HOT_SLOTS];

        MEMBER const Chunk &operator()(Place place) const {
            return chunks[place.slot];
        }
    };

    template <typename Compute> static MEMBER Held hold(int cols, Compute compute) {
        Held held;
        sweep(cols, [&](Place place) { held.chunks[place.slot] = compute(place); });
        return held;
    }

    template <typename Visit> static MEMBER void spans(int cols, Visit visit) {
        const int span = (int)blockDim.x * HOT_SLOTS * CHUNK;
#pragma unroll 1
        for (int first = 0; first < cols; first += span) {
            visit(first, min(span, cols - first));
        }
    }

    template <typename Visit> static MEMBER void with_8_bits(Format format, Visit visit) {
        if (format == FORMAT_INT8) {
            visit(Constant<FORMAT_INT8>{});
        } else {
            visit(Constant<FORMAT_E4M3>{});
        }
    }

    template <typename Peak, typename Visit>
    static MEMBER void write(const Tensor &out, Peak peak, Visit visit) {
        if (out.format == FORMAT_BF16) {
            const Bf16Row row(out, blockIdx.x);
            visit([&](int col, const Chunk &values) { row.store(col, values); });
            return;
        }
        const float row_peak = block_peak(peak());
        with_8_bits(out.format, [&](auto format) {
            constexpr Format F = decltype(format)::value;
            const Scale scale = scale_within(F, row_peak);
            const FixedRow<F> row(out, blockIdx.x);
            visit([&](int col, const Chunk &values) {
                row.deposit(col, quantized<F>(values, scale.to_code));
            });
            if (threadIdx.x == 0) {
                out.row_scales[blockIdx.x] = scale.to_value;
            }
        });
    }

    template <typename Produce> static MEMBER void write_row(const Tensor &out, Produce produce) {
        const int cols = (int)out.cols;
        const Held values = hold(cols, [&](Place place) { return produce(place, true); });
        write(
            out, [&] { return own_peak<Hot>(cols, values); },
            [&](auto store) {
                sweep(cols, [&](Place place) { store(place.col, values(place)); });
            });
    }

    template <typename R> struct Written {
        R row;
        Codes codes[HOT_SLOTS];
        float unrounded_peak;

        MEMBER void put(Place place, const Chunk &values) {
            codes[place.slot] = R::codes_of(values);
            row.deposit(place.col, codes[place.slot]);
            unrounded_peak = chunk_peak(unrounded_peak, values);
        }

        MEMBER Chunk operator()(Place place) const {
            return row.values(codes[place.slot], place.col);
        }

        // Rounding keeps order.
        MEMBER float peak() const {
            return row.values(R::codes_of({{unrounded_peak}}), 0).at[0];
        }
    };
};

// Whether a kernel may be hot, its product aside.
class HotIf {
  public:
    HotIf() = default;

    // For a row that is held whole.
    explicit HotIf(int64_t cols, bool narrow = false) : holds_(cols <= MAX_HOT_COLS && !narrow) {
    }

    HotIf kept(std::initializer_list<Tensor> tensors) const {
        return all<Bf16Row>(tensors);
    }

    HotIf floats(std::initializer_list<Tensor> tensors) const {
        return all<Fp32Row>(tensors);
    }

    // A plain array of floats, or NULL.
    HotIf vector(const float *floats) const {
        return also(Fp32Row::is_aligned(floats));
    }

    // For write_row.
    HotIf out(const Tensor &tensor) const {
        return also(Bf16Row::takes(tensor) || Int8Row::takes(tensor) || E4m3Row::takes(tensor));
    }

    HotIf also(bool condition) const {
        HotIf next = *this;
        next.holds_ = holds_ && condition;
        return next;
    }

    explicit operator bool() const {
        return holds_;
    }

  private:
    bool holds_ = true;

    template <typename R> HotIf all(std::initializer_list<Tensor> tensors) const {
        bool taken = true;
        for (const Tensor &tensor : tensors) {
            taken = taken && R::takes(tensor);
        }
        return also(taken);
    }
};

// Calls launch(walk) with the hot walk whose Product is the first of these rows to take `product`,
// or else with the general one.
template <typename... Rows, typename Launch>
static void with_walk_for(HotIf hot, const Tensor &product, Launch launch) {
    const bool launched = hot && ((Rows::takes(product) && (launch(Hot<Rows>{}), true)) || ...);
    if (!launched) {
        launch(General{});
    }
}

// A product is bf16 if a library has applied its scales; otherwise it is int8's or fp8's raw sums.
using Int8Sums = FixedRow<FORMAT_INT32, true>;
using Fp8Sums = FixedRow<FORMAT_BF16, true>;

template <typename Launch> static void with_walk(HotIf hot, const Tensor &product, Launch launch) {
    with_walk_for<Bf16Row, Int8Sums, Fp8Sums>(hot, product, launch);
}
