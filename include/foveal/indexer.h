// The indexer that chooses a Selection, and the target of its loss. docs/sparse.md defines both.
// The rules at the top of foveal/attention.h hold here too.
#pragma once

#include "foveal/attention.h"

namespace foveal {

/// A block's score is the sum of weights[h] * relu(dot(q[h], k)) over the heads of one key head,
/// where k is the block's last row. So only a block that lies whole in the range has one.
struct Indexer {
  Tensor q;  ///< [B,Sq,H,D], or packed [Tq,H,D].
  Tensor k;  ///< [B,Sk,Hkv,D], or packed.
  /// [B,Sq,2] or [Tq,2], int32: the rows of k from the first key of a query's document to the end
  /// of those that it sees. Indices count blocks from that first key. Any values are safe.
  Tensor ranges;
  Tensor weights;              ///< q's shape without the last axis, statistics dtype.
  std::int64_t key_block = 1;  ///< A power of two up to 128.
  bool deterministic = false;  ///< Make dk bitwise repeatable. All else always is.
};

/// Both are [B,Sq,Hkv,K], or packed.
struct TopKeys {
  /// int32: the K best blocks in ascending order, and then -1. Ties go to the first.
  Tensor indices;
  Tensor scores;  ///< Statistics dtype; -inf beside -1.
};

struct IndexerGradients {
  Tensor dscores;   ///< Read.
  Tensor dq;        ///< Written, with q's shape and dtype.
  Tensor dk;        ///< Written, with k's shape and the statistics dtype.
  Tensor dweights;  ///< Written, like weights.
};

/// q and k are those of an attention call, and lse is its result.
struct AttentionWeights {
  Tensor q;
  Tensor k;
  Tensor ranges;  ///< As in Indexer.
  Tensor lse;
  Selection select;
  std::optional<double> scale{};  ///< D^-0.5 if not given.
};

[[nodiscard]] std::size_t top_keys_workspace_bytes(const Indexer& indexer, std::int64_t count);
[[nodiscard]] std::size_t top_keys_backward_workspace_bytes(const Indexer& indexer,
                                                            std::int64_t count);

void top_keys(const Indexer& indexer, const TopKeys& top, const Resources& resources);
void top_keys_backward(const Indexer& indexer, const Tensor& indices,
                       const IndexerGradients& gradients, const Resources& resources);

/// Writes `sums`, [B,Sq,G,K] or packed, in the statistics dtype: exp(scale * dot(q, k) - lse),
/// summed over the heads that share a list and over a block's keys. It needs no workspace.
void selected_weights(const AttentionWeights& weights, const Tensor& sums,
                      const Resources& resources);

}  // namespace foveal
