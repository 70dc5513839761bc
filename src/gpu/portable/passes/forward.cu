// out = softmax(Q K^T) V, with queries resident.
#include "gpu/portable/pipeline/scores.cuh"

namespace foveal::gpu::portable {
namespace {

using Output = Accumulator<kWaveRows, kOwnDimV>;

/// Online softmax with lazy rescaling. Weights are exp2(scale2 * (score - reference)). The
/// reference is an earlier maximum of the row, updated only when a weight would exceed 2^8.
class Softmax {
 public:
  FOVEAL_DEVICE explicit Softmax(const Params& params) : params_(params) {
    FOVEAL_UNROLL
    for (Row& row : rows_) row = {kLowest, -infinity(), 0};
  }

  /// Turns logits into weights.
  FOVEAL_DEVICE void extend(Scores& scores, Output& out) {
    scores.each([&](float& x, int r, int) { rows_[r].top = fmaxf(rows_[r].top, x); });
    bool stale = false;
    FOVEAL_UNROLL
    for (const Row& row : rows_) stale |= exponent(row, row.top) > kHeadroom;
    if (any_lane(stale)) move_references(out);
    scores.each([&](float& x, int r, int) {
      x = fast_exp2(exponent(rows_[r], x));
      rows_[r].sum += x;
    });
  }

  /// The largest logit that this thread has held of the row.
  [[nodiscard]] FOVEAL_DEVICE float top(int r) const { return rows_[r].top * unit(); }

  /// Whether one of those logits was NaN, which fmaxf() ignores.
  [[nodiscard]] FOVEAL_DEVICE bool met_nan(int r) const {
    return rows_[r].sum != rows_[r].sum && rows_[r].reference != infinity();
  }

  [[nodiscard]] FOVEAL_DEVICE RowTotals finish(int r, float sink) const {
    return merge_sink<FastMath>(sum_over(kRowLanes, rows_[r].sum), rows_[r].reference * unit(),
                                sink);
  }

 private:
  static constexpr float kHeadroom = 8;
  /// Finite, so that hidden scores get weight 0 before a row has seen a key.
  static constexpr float kLowest = -0x1.fffffep127F;

  struct Row {
    float reference;
    float top;  ///< Of this thread's scores,
    float sum;  ///< and of its weights.
  };

  /// From a score to a logit.
  [[nodiscard]] FOVEAL_DEVICE float unit() const {
    return kOptions.adds() ? 1.0F : params_.logit_scale;
  }

  /// Subtracting first is exact near the maximum, however large that is.
  [[nodiscard]] FOVEAL_DEVICE float exponent(const Row& row, float score) const {
    return (score - row.reference) * params_.scale2;
  }

  /// A row rescales only if it needs to itself, so that other rows do not change its rounding.
  FOVEAL_DEVICE void move_references(Output& out) {
    float rescale[kOwnRows];
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      Row& row = rows_[r];
      const float top = max_over(kRowLanes, row.top);
      const float excess = exponent(row, top);
      rescale[r] = excess > kHeadroom ? fast_exp2(-excess) : 1.0F;
      row.reference = excess > kHeadroom ? top : row.reference;
      row.sum *= rescale[r];
    }
    out.each([&](float& x, int r, int) { x *= rescale[r]; });
  }

  const Params& params_;
  Row rows_[kOwnRows];
};

/// A stale value is still a lower bound, and spares nearly all of the atomics.
FOVEAL_DEVICE void raise_max_logit(float* target, float logit) {
  const float most = max_over(kRowLanes, logit);
  if (lane_column() == 0 && most > __ldcg(target)) atomic_max(target, most);
}

/// With `select`, a fold can be so large that each of a thread's rows has another head.
[[maybe_unused]] FOVEAL_DEVICE void raise_own_max_logit(const Params& params, const Work& work,
                                                        const Place& query, float top,
                                                        bool met_nan) {
  if (params.max_logit == nullptr) return;
  if constexpr (kOptions.raw) {
    top = raw_logit(params, kOptions, top, work.batch, static_cast<int>(query.head), work.kv_head);
  }
  if (met_nan) params.max_logit[query.head] = not_a_number();
  raise_max_logit(params.max_logit + query.head, top);
}

FOVEAL_DEVICE void store_results(const Params& params, const Work& work, const Softmax& softmax,
                                 const float* top_dots, Output& out) {
  const u32 head = Place(params, work, block_row(0)).head;
  const auto sink_of = [&](u32 own) {
    return params.sink != nullptr ? __ldg(params.sink + own) : -infinity();
  };
  [[maybe_unused]] const float sink = sink_of(head);
  [[maybe_unused]] float top = -infinity();
  FOVEAL_UNROLL
  for (int r = 0; r < kOwnRows; ++r) {
    Place query(params, work, block_row(r));
    query.batch = work.result_batch;
    auto* lse = query.in<float>(params.lse);
    const float earlier = carry_of(params, query).loads ? *lse : -infinity();
    if constexpr (kSlices > 1) __syncthreads();  // All have read it before any writes it.
    const bool merges = earlier != -infinity();
    const RowTotals totals = softmax.finish(r, merges     ? earlier
                                               : kGathers ? sink_of(query.head)
                                                          : sink);
    const float factor = kOptions.dropout ? totals.factor * params.gain : totals.factor;
    store_result(params, query, out, r, factor, merges ? totals.sink_share : 0.0F, params.result,
                 params.shape.dim_v);
    const bool changes = query.real && !(params.ring_step.given() && totals.lse == -infinity());
    if (changes && lane_column() == 0) *lse = totals.lse;
    if constexpr (kGathers) {
      raise_own_max_logit(params, work, query, kOptions.raw ? top_dots[r] : softmax.top(r),
                          softmax.met_nan(r));
    }
    if (kGathers || !query.real || params.max_logit == nullptr) continue;
    top = fmaxf(top, kOptions.raw ? top_dots[r] : softmax.top(r));
    if (softmax.met_nan(r))
      params.max_logit[head] = not_a_number();  // No atomic_max() replaces it.
  }
  if constexpr (kGathers) return;
  if constexpr (kOptions.raw) {
    top = raw_logit(params, kOptions, top, work.batch, static_cast<int>(head), work.kv_head);
  }
  if (params.max_logit != nullptr) raise_max_logit(params.max_logit + head, top);
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks) void foveal_forward(
    const __grid_constant__ Params params) {
  each_item(params, [&](const Work& work) {
    const ScoreResident q(params, work, params.q, params.shape.dim);
    Softmax softmax(params);
    Output out;
    float top_dots[kOwnRows];  // For Options::raw.
    for (float& top : top_dots) top = -infinity();
    each_visible_step(params, work, [&](const Step& step, Streamed keys) {
      Scores scores = dots(q, keys);
      if constexpr (kOptions.raw) step.raise_to_dots(scores, top_dots);
      step.to_logits(scores);
      softmax.extend(scores, out);
      step.drop(scores);
      gemm_add<kStepRows>(out, rounded(scores), keys.values().transposed());
    });
    store_results(params, work, softmax, top_dots, out);
  });
}

}  // namespace foveal::gpu::portable
