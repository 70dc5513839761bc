// What the host and the Hopper kernels agree on.
#pragma once

#include "core/fp8.h"
#include "core/scores.h"
#include "gpu/kernels/bias_plan.h"
#include "gpu/kernels/plan.h"
#include "gpu/kernels/rowwise.h"

namespace foveal::gpu::hopper {

constexpr int kSharedBytes = 227 * 1024;
constexpr int kWarpgroupRows = 64;  ///< Resident rows per math warpgroup: wgmma's M.
constexpr int kPanelColumns = 64;   ///< 128 bytes, the widest swizzle.
constexpr int kMaxFoldLog2 = 3;  ///< With up to 8 heads folded, a thread's two rows share a head.

/// In the first three, math warps hold queries and keys stream past. In the others it is the
/// reverse.
enum class Pass : int { forward, dq, dbias, dk_dv, dq_dk_dv, dk, dv };

/// What math warpgroups do one after the other.
enum class Turn : int { none, products, exponentials };

/// Everything that shapes one kernel. The table of them is in gpu/tilings.cpp.
struct Tiling {
  Pass pass;
  int dim;
  int dim_v;
  int warpgroups;                   ///< Math warpgroups, each with its own resident rows.
  int tile_rows;                    ///< Rows of a streamed tile.
  int score_stages;                 ///< Buffers for the streamed one of Q and K,
  int value_stages;                 ///< and for the streamed one of V and dO.
  int resident_stages;              ///< Buffers for each resident operand.
  bool score_operand_in_registers;  ///< The resident one of Q and K,
  bool value_operand_in_registers;  ///< and the resident one of V and dO.
  /// Exponentials are slow to issue, so the backward puts its other arithmetic between them. That
  /// needs dP. Only this many groups of 16 columns come first, while the tensor cores finish it.
  int early_groups;
  Turn turn;

  [[nodiscard]] FOVEAL_SHARED constexpr bool queries_resident() const {
    return pass <= Pass::dbias;
  }
  /// With dO in registers, the dq pass forms rowsum(dout * out) itself.
  [[nodiscard]] FOVEAL_SHARED constexpr bool writes_statistics() const {
    return pass == Pass::dq && value_operand_in_registers;
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int block_rows() const {
    return warpgroups * kWarpgroupRows;
  }
  /// The loaders are one more warpgroup.
  [[nodiscard]] FOVEAL_SHARED constexpr int threads() const { return 128 * (warpgroups + 1); }
};

/// The score options that a kernel is compiled with, and whether it serves stages.
struct Options {
  bool softcap;
  bool alibi;
  bool dropout;
  int bias_bytes;  ///< Of one value; 0 without a bias.
  bool staged;
  bool fp8;  ///< Q and K are e4m3. Forward only.

  /// Whether terms are added to the scaled dot product.
  [[nodiscard]] FOVEAL_SHARED constexpr bool adds() const { return alibi || bias_bytes > 0; }
  [[nodiscard]] FOVEAL_SHARED constexpr bool any() const { return softcap || dropout || adds(); }
  /// Whether V is e4m3 too. Its product then takes turns with the scores in the same registers,
  /// and leaves none for score options.
  [[nodiscard]] FOVEAL_SHARED constexpr bool fp8_values(const Tiling& tiling) const {
    return fp8 && !any() && tiling.tile_rows == tiling.dim_v;
  }
  /// Whether the options read the global rows of a stage.
  [[nodiscard]] FOVEAL_SHARED constexpr bool maps_rows() const {
    return staged && (dropout || adds());
  }
};

/// A CUtensorMap over [batch][row][head][column].
struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// A tile of queries holds 2^fold_log2 heads of each of its tokens, as consecutive rows.
struct Params {  // NOLINT(clang-analyzer-optin.performance.Padding): grouped by subject.
  TensorMap q, k, v, out, dout;
  Shape shape;
  WorkList work;
  int fold_log2;
  int heads_per_item;  ///< Query heads; several folds of them only where keys are resident.
  float scale;
  float tanh_scale;   ///< scale / softcap
  float logit_scale;  ///< From a dot product, or its tanh, to a logit.
  float scale2;       ///< The same in base 2; but log2(e) where adding terms applies the rest.
  const float* alibi;
  BiasView bias;
  /// Whole 16-byte pieces of the bias may be read below this address. 0 if its keys are not side by
  /// side.
  u64 bias_piece_limit;
  Dropout dropout;
  float gain;  ///< Of the weights that dropout keeps.
  const VisibleKeys* visible_keys;
  const Interval* visible_queries;
  View lse;
  StagePlan stage;

  // Forward.
  View result;
  const float* sink;
  float* max_logit;
  Fp8 fp8;

  // Backward.
  View dlse, dq, dk, dv;
  RowStatistics* statistics;
  FoldedRows statistics_rows;
  QuerySums dq_sums;
  bool deterministic;
  bool add_key_gradients;  ///< dk and dv are fp32 sums that several items add to.

  // The pass that makes dbias.
  BiasPlan bias_plan;
  BiasView dbias;
  const int* diagonals;
};

}  // namespace foveal::gpu::hopper
