// The host pass: from document boundaries to intervals and blocks of work.
#pragma once

#include <vector>

#include "core/call.h"

namespace foveal::cpu {

/// Consecutive queries of one document. A block with one KV head is a work *item*.
///
/// The query heads of a GQA group are *folded* into the lanes, so that they share K and V tiles:
/// lane `n` of a batch row is head `n % group` of row `n / group`.
struct Block {
  int batch = 0;
  int lanes = 0;
  i64 first_lane = 0;
  int diagonal = 0;      ///< Of its document.
  Interval keys{};       ///< Likewise, as global rows.
  bool follows = false;  ///< Whether the block before it in the plan is of the same document.
};

struct Plan {
  /// Throws std::invalid_argument for bad boundaries.
  explicit Plan(const Call& call);

  [[nodiscard]] const VisibleKeys& keys_of(int batch, int row) const {
    return visible[static_cast<i64>(batch) * q_rows + row];
  }

  int q_rows = 0;
  int block_lanes = 0;               ///< The most that a block may have.
  std::vector<VisibleKeys> visible;  ///< [batch, q_rows]; empty for padding.
  i64 blind_rows = 0;                ///< How many of them are empty.

  /// Large documents first, and within each the last queries first: under a causal mask, that is
  /// heaviest first. The blocks follow from the problem alone, never from the thread count.
  std::vector<Block> blocks;
  int most_lanes = 0;  ///< Of any block.
  int most_keys = 0;   ///< Of any document.

 private:
  /// Cuts rows of one document into blocks, the last first. `block` is the document's latest.
  void add_blocks(const Shape& shape, Interval rows, Block& block);
};

}  // namespace foveal::cpu
