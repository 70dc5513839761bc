// The forward's epilogue: writes an item's rows of lse and out, and raises max_logit.
#pragma once

#include "gpu/hopper/passes/softmax.cuh"
#include "gpu/hopper/pipeline/query_rows.cuh"

namespace foveal::gpu::hopper {

FOVEAL_DEVICE float sink_of(const Params& params, u32 head) {
  return params.sink != nullptr ? __ldg(params.sink + head) : -infinity();
}

/// By a whole warp. A stale value from L1 is still a lower bound, and spares nearly all of the
/// atomics.
FOVEAL_DEVICE void raise_max_logit(const Params& params, u32 head, float logit) {
  float* target = params.max_logit + head;
  if (!__any_sync(kAllLanes, logit > __ldca(target))) return;
  const int lanes_per_token = 4 << params.fold_log2;
  const float most = max_over_lanes(max_over_lanes(logit, 1, 4), lanes_per_token, 32);
  if (lane_index() < lanes_per_token && thread_column() == 0) atomic_max(target, most);
}

class Epilogue {
 public:
  FOVEAL_DEVICE explicit Epilogue(const Params& params) : params_(params) {}

  /// `top_dots` counts only with Options::raw.
  FOVEAL_DEVICE void write_statistics(const Work& work, const auto& softmax,
                                      const float* top_dots = nullptr) {
    u32 head = QueryRow(params_, work, 0).head;
    float sink = sink_of(params_, head);
    const float value_scale = kFp8Values ? params_.fp8.v.at(work.batch, work.kv_head) : 1.0F;
    float top = -infinity();
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const QueryRow query(params_, work, half);
      if (kTwoHeads && half == 1) {
        report_max_logit(work, head, top);
        head = query.head;
        sink = sink_of(params_, head);
        top = -infinity();
      }
      if (query.real) top = fmaxf(top, kOptions.raw ? top_dots[half] : softmax.top(half));
      // No later atomic_max() replaces a NaN.
      if (query.real && softmax.met_nan(half) && params_.max_logit != nullptr) {
        params_.max_logit[head] = not_a_number();
      }
      const RowCarry carry = carry_of(params_, query);
      auto* lse = query.in<float>(params_.lse);
      [[maybe_unused]] const float earlier = carry.loads ? *lse : -infinity();
      const bool merges = kOptions.ring && earlier != -infinity();
      const RowTotals totals = softmax.finish(half, merges ? earlier : sink);
      factors_.earlier[half] = merges ? totals.sink_share : 0.0F;
      factors_.own[half] = kOptions.dropout ? totals.factor * params_.gain : totals.factor;
      if constexpr (kFp8Values) factors_.own[half] *= value_scale;
      const bool changes = query.real && !(kOptions.ring && totals.lse == -infinity());
      if (changes && thread_column() == 0) *lse = totals.lse;
    }
    report_max_logit(work, head, top);
  }

  [[nodiscard]] FOVEAL_DEVICE const RowFactors& factors() const { return factors_; }

  /// Must follow write_statistics(), which computes the normalising factors.
  FOVEAL_DEVICE void write_output(const Work& work, Accumulator<kDimV>& acc) const {
    store_queries(params_, work, acc, factors_);
  }

 private:
  /// Only these kernels fold so many heads that a thread's two rows can differ in theirs.
  static constexpr bool kTwoHeads = kTiling.is_split() || kGathers;

  FOVEAL_DEVICE void report_max_logit(const Work& work, u32 head, float logit) const {
    if constexpr (kOptions.raw) {
      logit = raw_logit(params_, kOptions, logit, work.batch, static_cast<int>(head), work.kv_head);
    }
    if (params_.max_logit != nullptr) raise_max_logit(params_, head, logit);
  }

  const Params& params_;
  RowFactors factors_;
};

}  // namespace foveal::gpu::hopper
