// The tiled attention kernels, written once for every engine. Each result has one owner, the lane
// that holds its sum, so there are no atomics: the backward pass sweeps once with queries as its
// rows, for dQ, and once with keys, for dK and dV.
#pragma once

#include "cuda/attention_sweep.cuh"

#include "num/scale.h"

namespace attention {

// A product that sums over columns, such as P * V. In fp8 the left operand is scaled so that the
// peak of each row so far becomes the format's largest value, and the sums are in that scale.
template <typename Engine> class Product {
  public:
    LaneTile<Engine::WIDTH> sums = {};

    INLINE explicit Product(Format format) : format_(format) {
    }

    // Takes in the peak of a row's next tile, after the earlier tiles have shrunk by `decay`.
    // Returns the factor that carries the row's sums into the new scale.
    template <int N> INLINE float follow(int i, const float (&left)[N], float decay) {
        if (!format_is_scaled(format_)) {
            return decay;
        }
        const float earlier = peaks_[i] * decay;
        float peak = earlier;
#pragma unroll
        for (int j = 0; j < N; j++) {
            peak = max_or_nan(peak, fabsf(left[j]));
        }
        peaks_[i] = quad_max(peak);
        to_codes_[i] = scale_for_peak(FORMAT_E4M3, peaks_[i]).to_code;
        const float shrinkage = earlier * to_codes_[i] * (1 / format_traits(FORMAT_E4M3).largest);
        return peaks_[i] == earlier ? 1 : shrinkage;
    }

    template <int N, typename Columns>
    INLINE void add(float (&left)[LANE_ROWS][N], const Columns &right,
                    const float (&carries)[LANE_ROWS]) {
        if (format_is_scaled(format_)) {
            scale_rows(left, to_codes_);
        }
        Engine::accumulate(sums, carries, left, right, format_);
    }

    INLINE float to_value(int i) const {
        return scale_for_peak(format_, peaks_[i]).to_value;
    }

  private:
    Format format_;
    float peaks_[LANE_ROWS] = {}, to_codes_[LANE_ROWS] = {};
};

// The softmax of one row, a tile at a time.
class Softmax {
  public:
    // The null slot is shared out among the quad.
    INLINE explicit Softmax(bool null_slot)
        : top_(null_slot ? 0 : -format_traits(FORMAT_FP32).largest),
          sum_(null_slot ? 1.0F / QUAD : 0) {
    }

    // Turns scores into weights beside the top score so far. Returns by how much that has shrunk
    // the earlier weights.
    template <int N> INLINE float weigh(float (&scores)[N]) {
        float top = top_;
#pragma unroll
        for (int j = 0; j < N; j++) {
            top = max_or_nan(top, scores[j]);
        }
        top = quad_max(top);
        const float decay = fast_exp2(top_ - top);
        top_ = top;
        sum_ *= decay;
#pragma unroll
        for (int j = 0; j < N; j++) {
            scores[j] = fast_exp2(scores[j] - top);
            sum_ += scores[j];
        }
        return decay;
    }

    struct Total {
        float weight, log_sum;
    };

    INLINE Total total() const {
        const float weight = quad_sum(sum_);
        return {weight, fmaf(top_, LN_2, logf(weight))};
    }

  private:
    float top_; // the same throughout the quad
    float sum_; // of this lane's weights
};

template <typename Engine>
__global__ void __launch_bounds__(BLOCK_THREADS<Engine>, 1)
    attend_forward(const __grid_constant__ Problem problem) {
    using Queries = Sweep<Engine, QUERIES, false>;
    Queries sweep(problem);
    const Softmax empty(problem.shape.null_slot);
    Softmax softmaxes[LANE_ROWS] = {empty, empty};
    Product<Engine> out(sweep.format);

    sweep.run(1, [&](const typename Queries::Stage &stage, typename Queries::Step step) {
        LaneTile<Queries::COLUMNS> weights;
        float carries[LANE_ROWS];
        sweep.score(weights, stage, step);
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            const float decay = softmaxes[i].weigh(weights[i]);
#pragma unroll
            for (int j = 0; j < Queries::COLUMNS / QUAD; j++) {
                weights[i][j] *= sweep.scale(sweep.column_token(stage, j), CARRIED);
            }
            carries[i] = out.follow(i, weights[i], decay);
        }
        out.add(weights, stage.operands[CARRIED], carries);
    });

    float factors[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++) {
        const Softmax::Total total = softmaxes[i].total();
        factors[i] = out.to_value(i) / total.weight;
        if (sweep.has_row(i) && lane() % QUAD == 0) {
            problem.log_sums[sweep.token_index(i)] = total.log_sum;
        }
    }
    sweep.write(CARRIED, out.sums, factors);
}

// The left operands of a tile's gradients, with the scales of the right ones folded in: dS, which
// meets the columns' SCORING operand, and P, which meets their CARRIED one.
template <typename Engine, Role ROLE, typename Rows = Sweep<Engine, ROLE, true>>
INLINE void find_left_operands(LaneTile<Rows::COLUMNS> (&left)[OPERANDS], const Rows &sweep,
                               const typename Rows::Stage &stage, typename Rows::Step step) {
    LaneTile<Rows::COLUMNS> scores, dots;
    sweep.score(scores, stage, step);
    sweep.multiply(dots, stage, CARRIED);
#pragma unroll
    for (int j = 0; j < Rows::COLUMNS / QUAD; j++) {
        const Token column = sweep.column_token(stage, j);
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            const Token &row = sweep.row_token(i);
            const Token &query = ROLE == QUERIES ? row : column;
            const float p = fast_exp2(scores[i][j] - query.log2_sum);
            const float dot = dots[i][j] * sweep.scale(column, CARRIED);
            const float d_score = p * fmaf(dot, sweep.scale(row, CARRIED), -query.delta);
            left[SCORING][i][j] = d_score * sweep.scale(column, SCORING);
            left[CARRIED][i][j] = p * sweep.scale(column, CARRIED);
        }
    }
}

// With one pass, each tile may raise the peaks and is then added. With two, the first finds the
// peaks and the second adds.
template <typename Engine, Role ROLE>
__global__ void __launch_bounds__(BLOCK_THREADS<Engine>, 1)
    attend_backward(const __grid_constant__ Problem problem) {
    using Rows = Sweep<Engine, ROLE, true>;
    constexpr int GRADIENTS = ROLE == QUERIES ? 1 : OPERANDS; // dQ, or dK and dV
    Rows sweep(problem);
    const int passes = format_is_scaled(sweep.format) ? problem.shape.passes : 1;
    const Product<Engine> empty(sweep.format);
    Product<Engine> gradients[OPERANDS] = {empty, empty};

    sweep.run(passes, [&](const typename Rows::Stage &stage, typename Rows::Step step) {
        LaneTile<Rows::COLUMNS> left[OPERANDS];
        find_left_operands<Engine, ROLE>(left, sweep, stage, step);
#pragma unroll
        for (int operand = 0; operand < GRADIENTS; operand++) {
            float carries[LANE_ROWS] = {1, 1};
            if (step.pass == 0) {
                carries[0] = gradients[operand].follow(0, left[operand][0], 1);
                carries[1] = gradients[operand].follow(1, left[operand][1], 1);
            }
            if (step.pass == passes - 1) {
                gradients[operand].add(left[operand], stage.operands[operand], carries);
            }
        }
    });

#pragma unroll
    for (int operand = 0; operand < GRADIENTS; operand++) {
        const float scale = operand == SCORING ? problem.shape.scale : 1;
        const Product<Engine> &gradient = gradients[operand];
        sweep.write((Operand)operand, gradient.sums,
                    {scale * gradient.to_value(0), scale * gradient.to_value(1)});
    }
}

template <typename Engine> class PassesOf {
    using Forward = Sweep<Engine, QUERIES, false>;
    using Queries = Sweep<Engine, QUERIES, true>;
    using Keys = Sweep<Engine, KEYS, true>;

    static cudaError_t prepare() {
        return first_error({
            allow_shared_bytes(attend_forward<Engine>, sizeof(typename Forward::Shared)),
            allow_shared_bytes(attend_backward<Engine, QUERIES>, sizeof(typename Queries::Shared)),
            allow_shared_bytes(attend_backward<Engine, KEYS>, sizeof(typename Keys::Shared)),
        });
    }

    static void forward(const Problem &problem, cudaStream_t stream) {
        launch(attend_forward<Engine>, Forward::grid(problem, stream), problem);
    }

    static void backward(const Problem &problem, cudaStream_t stream) {
        launch(attend_backward<Engine, QUERIES>, Queries::grid(problem, stream), problem);
        launch(attend_backward<Engine, KEYS>, Keys::grid(problem, stream), problem);
    }

  public:
    static constexpr Passes TABLE = {prepare, forward, backward};
};

} // namespace attention
