// The `mask` argument, as back ends see it: spans of storage rows, or an array of booleans.
//
// It hides pairs that the documents and the MaskRule would show, and never shows any other. Which
// rows are written, and when, follows from those two alone, as it does beside a bias of -inf.
#pragma once

#include "core/bias.h"
#include "core/mask.h"

namespace foveal {

/// int32 or int64 [batch, row, span, 2], with strides in elements. Its values may be anything.
struct SpanArray {
  const void* data = nullptr;
  i64 batch_stride = 0;
  i64 row_stride = 0;
  i64 span_stride = 0;
  i64 end_stride = 0;
  int count = 0;  ///< Spans in each row; 0 if none were given.
  bool wide = false;

  /// Cut to the `limit` rows of the other side.
  [[nodiscard]] FOVEAL_SHARED Interval at(i64 batch, i64 row, int span, int limit) const {
    const i64 offset = batch * batch_stride + row * row_stride + span * span_stride;
    const i64 begin = clamped<i64>(value(offset), 0, limit);
    const i64 end = clamped<i64>(value(offset + end_stride), begin, limit);
    return {static_cast<int>(begin), static_cast<int>(end)};
  }

 private:
  [[nodiscard]] FOVEAL_SHARED i64 value(i64 offset) const {
    return wide ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
  }
};

/// Has spans of one or both sides, or booleans, or nothing. In a ring step, `query` and the
/// booleans have a row for each local query. All other rows and all values are global.
struct UserMask {
  SpanArray query;    ///< One or two ranges of keys for each query.
  SpanArray key;      ///< One range of queries for each key.
  BiasView booleans;  ///< One byte each. Any but 0 shows its pair.
  BiasShape shape;    ///< Of the booleans.
  bool has_booleans = false;

  [[nodiscard]] FOVEAL_SHARED bool has_spans() const { return query.count > 0 || key.count > 0; }
  [[nodiscard]] FOVEAL_SHARED bool given() const { return has_spans() || has_booleans; }
};

}  // namespace foveal
