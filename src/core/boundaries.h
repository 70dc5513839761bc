// Reading and checking the arrays that say where documents lie, on the host or on a device.
#pragma once

#include "core/basics.h"
#include "core/mask.h"

namespace foveal {

/// An int32 or int64 array of one or two axes.
struct IndexArray {
  const void* data = nullptr;
  i64 batch_stride = 0;
  i64 stride = 0;
  bool wide = false;
  bool given = false;

  [[nodiscard]] FOVEAL_SHARED i64 at(i64 index, i64 batch = 0) const {
    const i64 offset = batch * batch_stride + index * stride;
    return wide ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
  }
};

/// What can be wrong with boundaries. A CPU throws the text and a GPU prints it.
enum class Fault : int { none, offset_range, offset_order, length_range, repeated_id };

FOVEAL_SHARED const char* describe(Fault fault) {
  switch (fault) {
    case Fault::offset_range:
      return "cu_seqlens holds an offset that is negative or past the last row";
    case Fault::offset_order:
      return "cu_seqlens is not ascending";
    case Fault::length_range:
      return "seqlens holds a length that is negative or longer than its slot";
    case Fault::repeated_id:
      return "segment_ids repeats an id in two separate runs of one row";
    default:
      return "no fault";
  }
}

/// One document's real rows on one side.
struct Slot {
  int batch = 0;
  Interval rows;
  Fault fault = Fault::none;
  i64 culprit = 0;  ///< The value that caused `fault`.
};

/// The documents of the queries, or of the keys.
struct Boundaries {
  IndexArray cu_seqlens;
  IndexArray seqlens;
  IndexArray segment_ids;  ///< If given, documents are its runs and slot() does not apply.
  int rows = 0;            ///< Per batch row.
  int slots = 0;           ///< N beside cu_seqlens, and else the batch size.
  int slot_rows = 0;       ///< If not 0, a batch is taken as one pack, with slots of this size.

  /// Whether each batch row is one document, without padding.
  [[nodiscard]] FOVEAL_SHARED bool is_whole() const {
    return !cu_seqlens.given && !seqlens.given && !segment_ids.given && slot_rows == 0;
  }

  [[nodiscard]] FOVEAL_SHARED Slot slot(int index) const {
    i64 begin = i64{index} * slot_rows;
    i64 end = slot_rows > 0 ? begin + slot_rows : rows;
    if (cu_seqlens.given) {
      begin = cu_seqlens.at(index);
      end = cu_seqlens.at(index + 1);
      if (begin < 0 || begin > rows) return {0, {}, Fault::offset_range, begin};
      if (end < 0 || end > rows) return {0, {}, Fault::offset_range, end};
      if (end < begin) return {0, {}, Fault::offset_order, end};
    }
    if (seqlens.given) {
      const i64 length = seqlens.at(index);
      if (length < 0 || length > end - begin) return {0, {}, Fault::length_range, length};
      end = begin + length;
    }
    return {cu_seqlens.given || slot_rows > 0 ? 0 : index,
            {static_cast<int>(begin), static_cast<int>(end)}};
  }
};

}  // namespace foveal
