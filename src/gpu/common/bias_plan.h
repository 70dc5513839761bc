// What the kernels that make dbias share.
#pragma once

#include "core/bias.h"
#include "gpu/plan/plan.h"

namespace foveal::gpu {

/// The keys of a block of queries.
struct Span {
  VisibleKeys hull;  ///< Holds all that any of them sees.
  Interval clear;    ///< All of them see these, and the block is full.
};

/// fp32 sums of dS for a bias that batch rows or heads share, which the dq pass adds to. For each
/// group of 8 keys it holds the band of queries that may see them:
/// [batch][head][group][height][8], with the bias's own batch rows and heads.
struct BiasBand {
  float* sums;
  int groups;
  int height;  ///< 0 if dbias has a pass of its own.
  int first_place;
  int places_per_group;  ///< By which the band moves: 8, or 0 if it holds all queries.
  u32 batch_stride;      ///< In rows of 8, and 0 for an axis that the bias shares.
  u32 head_stride;
  u32 rows;

  [[nodiscard]] FOVEAL_SHARED bool given() const { return height > 0; }
  /// Of a query in a group's band, unless that is `height` or more.
  [[nodiscard]] FOVEAL_SHARED u32 place(u32 query, u32 group) const {
    return first_place + query - places_per_group * group;
  }
  [[nodiscard]] FOVEAL_SHARED u32 row(u32 batch, u32 head, u32 query, u32 group) const {
    return batch * batch_stride + head * head_stride + group * height + place(query, group);
  }
};

struct BiasPlan {
  static constexpr int kBlockRows = 128;
  static constexpr int kKeySums = 8;

  /// The axes over which tiles are dealt out; each tile sums over the others.
  BiasShape owners;
  Span* spans;  ///< [batch][block of queries]
  /// [batch][head][kKeySums][key], for a bias that all queries share. Its tiles would be too few if
  /// each also summed over batch rows and heads.
  float* key_sums;
  u32* drawn;
  BiasBand band;
  const int* faulty;
  bool aligned;  ///< Rows of dbias can be written 16 bytes at a time.

  FOVEAL_SHARED static i64 key_sums_row(const Shape& shape, i64 batch, int head, int part) {
    return ((batch * shape.heads + head) * kKeySums + part) * shape.k_rows;
  }
};

struct SpanParams {
  Shape shape;
  const VisibleKeys* visible_keys;
  BiasPlan plan;
};

/// dbias from `plan.band` or `plan.key_sums`, or without them the gradient of whole rows of logits.
struct BiasSumParams {
  Shape shape;
  BiasPlan plan;
  const RowStatistics* statistics;
  FoldedRows rows;
  View dlse;
  const float* sink;
  BiasShape dbias_shape;  ///< With a ring step's local keys.
  BiasView dbias;
  bool float32;
  RingStepPlan ring_step;
  RowMap stage_keys;
};

/// dbias from stored dS, in a batch without boundaries. It has the call's heads, queries and keys.
struct StoredBiasParams {
  static constexpr int kBlockWarps = 8;

  Shape shape;
  StoredDs stored;
  const DsRound* round;
  int batch;  ///< The bias's own.
  BiasView dbias;
  bool aligned;  ///< As in a BiasPlan.

  [[nodiscard]] FOVEAL_SHARED i64 warps_per_matrix() const {
    return i64{ceil_div(shape.q_rows, kBlockWarps * Slab::kGroupRows)} * kBlockWarps *
           ceil_div(shape.k_rows, Slab::kKeys);
  }
};

}  // namespace foveal::gpu
