// A *ring step* is one call of context parallelism: local queries against some of the keys.
//
// Documents, masks, dropout, ALiBi and the bias's key axis count global rows, those of the
// unsharded problem. Tensors hold local rows. Local rows are in global order, so an interval of
// global rows is an interval of local ones, and interval ends that never decrease still never do.
#pragma once

#include "core/basics.h"
#include "core/mask.h"
#include "core/view.h"

namespace foveal {

#ifdef FOVEAL_WITHOUT_RING
constexpr bool kMayRing = false;
#else
constexpr bool kMayRing = true;
#endif

/// Local rows from `local` up to the next piece: the global rows `global`, `global + stride`, ...
struct alignas(8) Piece {
  /// The `global` of a piece that only ends the one before it. Any number of those close a list.
  static constexpr int kEnd = 0x7fffffff;

  int local = 0;
  int global = 0;
};

/// The global rows of consecutive local rows of one piece.
struct GlobalRows {
  int first = 0;
  int stride = 1;
  int count = 0;
};

/// Between one side's local and global rows. Without pieces the two are the same. Local rows before
/// the first piece and after the last take no part.
struct RowMap {
  const Piece* pieces = nullptr;  ///< On the call's device; both fields ascend.
  int count = 0;
  int stride = 1;  ///< Above 1 only for striped rows.

  [[nodiscard]] FOVEAL_SHARED bool is_identity() const { return !kMayRing || count == 0; }

  [[nodiscard]] FOVEAL_SHARED bool takes_part(int row) const {
    return is_identity() || (pieces[0].local <= row && row < pieces[count - 1].local);
  }

  /// For a row that takes part.
  [[nodiscard]] FOVEAL_SHARED int global(int row) const {
    if (is_identity()) return row;
    const Piece piece = pieces[holding(row)];
    return piece.global + (row - piece.local) * stride;
  }

  /// For rows that lie in one piece.
  [[nodiscard]] FOVEAL_SHARED GlobalRows global(Interval rows) const {
    return {global(rows.begin), stride, rows.size()};
  }

  /// Where the piece that holds a local row ends.
  [[nodiscard]] FOVEAL_SHARED int piece_end(int row) const {
    return is_identity() ? Piece::kEnd : pieces[holding(row) + 1].local;
  }

  /// The local rows among these global ones.
  [[nodiscard]] FOVEAL_SHARED Interval local(Interval rows) const {
    return is_identity() ? rows : Interval{first_from(rows.begin), first_from(rows.end)};
  }

  [[nodiscard]] FOVEAL_SHARED VisibleKeys local(VisibleKeys keys) const {
    return {local(keys.kept), local(keys.band)};
  }

 private:
  /// How many pieces have `field` below `limit`.
  [[nodiscard]] FOVEAL_SHARED int below(int Piece::*field, int limit) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      if (pieces[middle].*field < limit) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  [[nodiscard]] FOVEAL_SHARED int holding(int row) const {
    return below(&Piece::local, row + 1) - 1;
  }

  /// The first local row whose global row is at least `row`.
  [[nodiscard]] FOVEAL_SHARED int first_from(int row) const {
    const int next = below(&Piece::global, row);
    if (next == 0) return pieces[0].local;
    const Piece piece = pieces[next - 1];
    return piece.local +
           lesser(ceil_div(row - piece.global, stride), pieces[next].local - piece.local);
  }
};

/// A precise backward needs each row's whole sum of dS before any dk, so it runs all its steps
/// twice. The first sweep writes only `corrections` and perhaps dq, and the second all else.
enum class Sweep : int { only, first, second };

/// If given, the call is one of several ring steps that together cover every visible (query, key)
/// pair exactly once, and in which every query row takes part at least once.
///
/// out and dq have q's dtype, need no initial value, and are complete after the last step. Until a
/// row has met all its keys it is carried in `accumulator`, so that it is rounded only once.
/// With a UserMask the steps may leave out keys that it hides, so a row may never meet them all.
/// Then each step in which it meets keys stores both the accumulator and the rounded row, and its
/// first step writes zeros if it meets none.
///
/// The forward merges into lse, which starts as -inf, and raises max_logit. A row's earlier lse
/// enters the softmax as a sink does, with its earlier out as that sink's value; while it is -inf
/// the real sink enters instead, and so exactly once.
///
/// The backward reads the final out and lse. It adds to dk, dv, dsink and dbias, which have the
/// statistics dtype. dsink gets the share of every query that sees a key in the step, so ask for it
/// only in steps that together hold each query once. A GPU adds the whole gradient of a bias that
/// all keys share in the step that holds the query's own key.
struct RingStep {
  RowMap queries;
  RowMap keys;
  // State that the back end carries from one ring step of a pass to the next.
  View accumulator;         ///< Like out or dq, in the statistics dtype. Needs no initial value.
  int* keys_met = nullptr;  ///< [batch * q_rows]. Starts as zeros.
  /// Optional: [1 + batch * global rows][4], aligned to four ints. Starts as zeros. A GPU caches
  /// the segment ids' runs here, so that only the first ring step scans the ids.
  int* segments = nullptr;
  /// Of a precise backward: like the accumulator, with kExcessColumns more. Starts as zeros.
  View corrections{};
  Sweep sweep = Sweep::only;

  static constexpr int kExcessColumns = 32;

  [[nodiscard]] FOVEAL_SHARED bool given() const { return queries.count > 0; }
};

}  // namespace foveal
