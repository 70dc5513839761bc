// A validated call in one canonical form: what the public API hands to a back end.
#pragma once

#include <array>
#include <cstddef>

#include "core/bias.h"
#include "core/boundaries.h"
#include "core/fp8.h"
#include "core/mask.h"
#include "core/ring_step.h"
#include "core/scores.h"
#include "core/selection.h"
#include "core/user_mask.h"
#include "core/view.h"
#include "foveal/attention.h"

namespace foveal {

/// Any of batch, q_rows and k_rows may be 0; heads and head sizes are positive.
struct Call {
  Device device;
  DType dtype = DType::float32;  ///< Of out, and of q, k and v unless they are encoded.
  Shape shape;
  View q, k, v;
  bool values_in_keys = false;  ///< v is a view of k's first dim_v columns.
  /// dv is a view of dk's first columns, which get the sum of both. Unlike values_in_keys, it stays
  /// set where v is a quantised copy.
  bool dv_in_dk = false;
  Boundaries queries, keys;  ///< Both have segment_ids, or else both have the same slot count.
  RingStep ring_step;
  MaskRule mask;
  UserMask user_mask;
  KeySelection selection{};
  double scale = 1;
  ScoreRule scores;
  Bias bias;
  Dropout dropout;
  const void* sink = nullptr;  ///< [heads], statistics dtype, or null.
  bool deterministic = false;  ///< Gradients must be bitwise repeatable. The forward always is.
  bool invariant = false;      ///< The order of a row's sums follows from its document alone.
  bool precise = false;        ///< The backward corrects delta and dq by each row's sum of dS.
  Fp8 fp8{};
  std::array<BlockScales, 3> block_scales{};  ///< Of q, k and v, with Fp8::blocks.
  Backend backend = Backend::automatic;
  bool load_only = false;  ///< A GPU loads the call's kernels, and runs nothing.

  /// Whether the host knows every document's length: each is a whole batch row.
  [[nodiscard]] bool is_whole() const { return queries.is_whole() && keys.is_whole(); }

  /// Whether a score depends on the indices of its query and key.
  [[nodiscard]] bool reads_rows() const { return bias.given || scores.has_alibi || dropout.on(); }

  [[nodiscard]] std::array<Fp8Operand, 3> fp8_operands() const {
    const RealRows real_keys{keys, ring_step.keys};
    return {{{q,
              fp8.q,
              {queries, ring_step.queries},
              shape.q_rows,
              shape.heads,
              shape.dim,
              block_scales[0]},
             {k, fp8.k, real_keys, shape.k_rows, shape.kv_heads, shape.dim, block_scales[1]},
             {v, fp8.v, real_keys, shape.k_rows, shape.kv_heads, shape.dim_v, block_scales[2]}}};
  }
};

struct ForwardBuffers {
  View out, lse;
  void* max_logit = nullptr;  ///< [heads], or null.
};

struct BackwardBuffers {
  View out, lse, dout, dlse;
  View dq, dk, dv;
  void* dsink = nullptr;  ///< [heads], or null.
  BiasView dbias;         ///< Of the bias's shape and dtype; no data if it is not wanted.
};

/// What every back end provides. The size functions read no pointer or stride, and the others are
/// given at least that much workspace.
struct Kernels {
  std::size_t (*forward_workspace_bytes)(const Call&);
  std::size_t (*backward_workspace_bytes)(const Call&);
  void (*forward)(const Call&, const ForwardBuffers&, const Resources&);
  void (*backward)(const Call&, const BackwardBuffers&, const Resources&);
};

}  // namespace foveal
