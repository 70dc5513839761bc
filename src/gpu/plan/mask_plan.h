// The part of the plan that is specific to a call with a UserMask. All rows are local.
#pragma once

#include "core/mask.h"

namespace foveal::gpu {

constexpr int kMaskThreads = 256;
/// A thread classes one tile, and waits on memory. Small blocks keep more threads busy on short
/// lists.
constexpr int kListingThreads = 64;
constexpr int kListingBlocks = 8;  ///< On each SM.

/// Of several rows' intervals: what any of them holds (or more), and what all hold.
struct alignas(16) Extent {
  Interval hull;
  Interval core;
};

/// One side's spans, cut to the other side's rows. Two spans of a row are in order, and if they
/// touch, both are their union.
struct Spans {
  static constexpr int kGroupRows = 16;

  Interval* rows;  ///< [batch * rows][count]
  Extent* groups;  ///< [batch][group of kGroupRows rows][count]
  int count;       ///< 0 if the side has none.
};

/// A boolean mask, with 32 keys in each word. Strides count words, and are 0 where it broadcasts.
struct MaskBits {
  u32* words;  ///< Null without a boolean mask.
  i64 batch_stride;
  i64 head_stride;
  int row_stride;
  int last_word;  ///< Of a row. Where all keys share one, it is all ones or all zeros.

  [[nodiscard]] FOVEAL_SHARED u32* row(u32 batch, u32 head, u32 query) const {
    return words + batch * batch_stride + head * head_stride + i64{query} * row_stride;
  }
};

struct MaskPlan {
  Spans queries;
  Spans keys;
  MaskBits bits;
};

/// One streamed tile of an item, and which parts of the mask can hide any of its scores.
struct ListedTile {
  static constexpr u32 kOwnEdge = 1;    ///< The resident rows' intervals and spans can.
  static constexpr u32 kOtherEdge = 2;  ///< The streamed rows' spans, or the booleans, can.
  static constexpr int kRowShift = 2;
  static constexpr int kMostRows = (1 << 30) - (1 << 16);

  u32 bits;

  FOVEAL_SHARED static ListedTile with_edges(u32 row, u32 edges = kOwnEdge | kOtherEdge) {
    return {row << kRowShift | edges};
  }

  [[nodiscard]] FOVEAL_SHARED int row() const { return static_cast<int>(bits >> kRowShift); }
  [[nodiscard]] FOVEAL_SHARED bool has(u32 edges) const { return (bits & edges) != 0; }
};

/// The *tile lists* of a work list's items. An item owns `per_row` words for each of its resident
/// rows, so the lists take memory linear in the tokens. Where that is too few, each ListedTile
/// stands for a *granule* of 2, 4, 8 or more consecutive tiles.
struct TileLists {
  // A list is these two words, its ListedTiles, and one more word that may be read ahead.
  static constexpr int kTiles = 0;
  static constexpr int kGranuleLog2 = 1;
  static constexpr int kFirst = 2;
  static constexpr int kSpareWords = 3;

  u32* words;
  i64 head_stride;  ///< 0 unless the mask differs between heads.
  int per_row;

  /// `row` counts over all batch rows.
  [[nodiscard]] FOVEAL_SHARED u32* of(u32 row, u32 head) const {
    return words + head * head_stride + i64{row} * per_row;
  }
};

}  // namespace foveal::gpu
