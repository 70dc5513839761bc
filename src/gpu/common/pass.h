// What the host and the attention kernels of both GPU back ends agree on.
#pragma once

#include "core/fp8.h"
#include "core/scores.h"
#include "gpu/common/bias_plan.h"
#include "gpu/common/rowwise.h"
#include "gpu/plan/dense_work.h"

namespace foveal::gpu {

constexpr int kMaxFoldLog2 = 3;  ///< With up to 8 heads folded, a thread's rows share a head.

/// In the first five, queries are resident and keys streamed (see plan/plan.h); then the reverse.
/// The last makes dq, dk and dv as it slides along the documents, and needs no work list.
enum class Pass : int {
  forward,
  dq,
  precise_dq,
  stored_dq,
  dbias,
  dk_dv,
  dq_dk_dv,
  dk,
  dv,
  sliding
};

FOVEAL_SHARED constexpr bool queries_resident(Pass pass) { return pass <= Pass::dbias; }
FOVEAL_SHARED constexpr bool needs_dp(Pass pass) {
  return pass != Pass::forward && pass != Pass::dv;
}
/// Whether the pass over resident keys also adds to an fp32 accumulator of dq.
FOVEAL_SHARED constexpr bool is_fused(Pass pass) { return pass == Pass::dq_dk_dv; }

/// What a kernel is compiled with. kOptionFields, in gpu/schedule/family.h, lists the fields too.
struct Options {
  bool softcap = false;
  bool alibi = false;
  bool dropout = false;
  bool bias = false;     ///< Of q's dtype,
  bool bias32 = false;   ///< or of fp32.
  bool ring = false;     ///< It serves ring steps.
  bool fp8 = false;      ///< Q and K are e4m3. Only in Hopper's forward.
  bool decoded = false;  ///< See Fp8::decoded. In all other kernels, for input that is e4m3.
  bool raw = false;      ///< max_logit is of the dot products, and those differ from the logits.
  bool mask = false;     ///< The call has a UserMask, so items have tile lists,
  bool select = false;   ///< or with a KeySelection, gathers.

  /// The size of one bias element; 0 without a bias.
  [[nodiscard]] FOVEAL_SHARED constexpr int bias_bytes() const { return bias32 ? 4 : bias ? 2 : 0; }
  /// Whether terms are added to the scaled dot product.
  [[nodiscard]] FOVEAL_SHARED constexpr bool adds() const { return alibi || bias || bias32; }
  [[nodiscard]] FOVEAL_SHARED constexpr bool changes_logits() const { return softcap || adds(); }
  /// Whether a score depends on the indices of its query and key.
  [[nodiscard]] FOVEAL_SHARED constexpr bool reads_rows() const { return dropout || adds(); }
  [[nodiscard]] FOVEAL_SHARED constexpr bool any() const {
    return softcap || reads_rows() || decoded;
  }
  /// Whether V is e4m3 too. P V and Q K^T then alternate between two accumulators of equal size,
  /// which leaves no registers for score options or a tile list.
  [[nodiscard]] FOVEAL_SHARED constexpr bool fp8_values(const auto& tiling) const {
    return fp8 && !any() && !mask && tiling.tile_rows == tiling.dim_v;
  }
  /// Whether a call can be dense (see plan/dense_work.h). The planner aligns tiles for a bias or
  /// FP8.
  [[nodiscard]] FOVEAL_SHARED constexpr bool may_be_dense() const {
    return !ring && !mask && !select && bias_bytes() == 0 && !fp8 && !decoded;
  }
  /// Whether the options read the global rows of a ring step.
  [[nodiscard]] FOVEAL_SHARED constexpr bool maps_rows() const { return ring && reads_rows(); }
};

/// The factors that Options::decoded applies to a tile whose queries are of one head.
struct Mantissas {
  float of_scores = 1;
  float of_gradient = 1;  ///< That of the streamed side, which dS is multiplied with.

  Mantissas() = default;
  FOVEAL_SHARED Mantissas(const Fp8& fp8, Pass pass, int batch, int head, int kv_head) {
    const float q = fp8.q.mantissa(batch, head);
    const float k = fp8.k.mantissa(batch, kv_head);
    of_scores = q * k;
    if (pass != Pass::dbias) of_gradient = queries_resident(pass) ? k : q;
  }
};

/// A tile of queries holds 2^fold_log2 heads of each of its tokens, as consecutive rows.
struct PassParams {  // NOLINT(clang-analyzer-optin.performance.Padding): grouped by subject.
  Shape shape;
  WorkList work;
  DenseWork dense;
  int fold_log2;
  int heads_per_item;  ///< Query heads; several folds of them only where keys are resident.
  float scale;
  float tanh_scale;   ///< scale / softcap
  float logit_scale;  ///< From a dot product, or its tanh, to a logit.
  float scale2;       ///< The same in base 2; but log2(e) where adding terms applies the rest.
  Fp8 fp8;
  const float* alibi;
  BiasView bias;
  Dropout dropout;
  float gain;  ///< Of the weights that dropout keeps.
  const VisibleKeys* visible_keys;
  const Interval* visible_queries;
  View lse;
  RingStepPlan ring_step;

  // Forward.
  View result;
  const float* sink;  ///< Also for Pass::precise_dq.
  float* max_logit;

  // Backward.
  View dlse, dq, dk, dv;
  RowStatistics* statistics;
  FoldedRows statistics_rows;
  /// The kernel before this one may still be writing the statistics of this many last heads, and
  /// zeroing their part of `dq_accum`. If there are any, every earlier kernel has ended.
  int late_heads;
  DqAccumulator dq_accum;
  DqProgress dq_progress;
  int first_column;  ///< Of dq, where a launch makes only Variant::dq_columns of them.
  bool deterministic;
  bool add_key_gradients;     ///< dk and dv are fp32 accumulators that several items add to.
  bool own_key_accumulators;  ///< Each group of heads_per_item has its own, as a head of those.

  // A round of a schedule with stored dS.
  StoredDs stored_ds;
  const DsRound* ds_round;  ///< Null in any other launch.
  u32* drawn_in_round;

  // The sliding pass.
  const Run* query_runs;
  const Run* key_runs;
  const int* query_run_count;
  const int* faulty;

  // The pass that makes dbias.
  BiasPlan bias_plan;
  BiasView dbias;
  const int* diagonals;

  MaskPlan user_mask;
};

}  // namespace foveal::gpu
