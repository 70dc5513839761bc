#include "parallel/batch.h"

#include "core/refuse.h"
#include "core/view.h"

namespace foveal::parallel {
namespace {

std::vector<Interval> lay_out(const std::vector<i64>& slots, const std::vector<i64>& real,
                              int& total) {
  if (real.size() != slots.size()) {
    refuse("seqlens has ", real.size(), " entries; expected one for each of the ", slots.size(),
           " in lengths");
  }
  std::vector<Interval> documents;
  int begin = 0;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] < 0 || slots[i] > Shape::kMaxRows - begin) {
      refuse("lengths holds ", slots[i], "; expected lengths of 0 or more, and at most ",
             Shape::kMaxRows, " tokens in all");
    }
    if (real[i] < 0 || real[i] > slots[i]) {
      refuse("seqlens holds ", real[i], "; expected 0 to its entry in lengths, ", slots[i]);
    }
    documents.push_back({begin, begin + static_cast<int>(real[i])});
    begin += static_cast<int>(slots[i]);
  }
  total = greater(total, begin);
  return documents;
}

Interval cut(std::span<const int> ends, int total) {
  const int begin = clamped(ends[0], 0, total);
  return {begin, clamped(ends[1], begin, total)};
}

/// The keys of one range or two, as two that do not overlap.
std::array<Interval, 2> disjoint(std::span<const int> ends, int total) {
  Interval first = cut(ends, total);
  Interval second = cut(ends.last(2), total);
  if (second.begin < first.begin) std::swap(first, second);
  return {first, {greater(first.end, second.begin), greater(first.end, second.end)}};
}

}  // namespace

Batch::Batch(const Lengths& lengths, const std::optional<Lengths>& seqlens) : slots(lengths) {
  const Lengths& real = seqlens ? *seqlens : lengths;
  if (real.size() != lengths.size()) {
    refuse("seqlens has ", real.size(), " batch rows; expected the ", lengths.size(),
           " of lengths");
  }
  for (std::size_t row = 0; row < lengths.size(); ++row) {
    documents.push_back(lay_out(lengths[row], real[row], total));
  }
}

Batch Batch::with_spans(i64 rows, std::span<const int> query, std::span<const int> key) const {
  if (rows < 1 || (rows > 1 && documents.size() != 1 && rows != std::ssize(documents))) {
    refuse("mask has ", rows, " batch rows; expected the ", documents.size(), " of lengths");
  }
  const auto one_range = static_cast<std::size_t>(2 * rows * total);
  const std::size_t width = query.size() > one_range ? 4 : 2;
  if ((!query.empty() && 2 * query.size() != width * one_range) ||
      (!key.empty() && key.size() != one_range)) {
    refuse("mask has ", query.size(), " and ", key.size(), " integers; expected spans of ", total,
           " rows");
  }
  Batch batch = *this;
  batch.spans.assign(rows, {});
  for (Spans& own : batch.spans) {
    for (int row = 0; row < total && !query.empty(); ++row, query = query.subspan(width)) {
      own.query.push_back(disjoint(query.first(width), total));
    }
    for (int row = 0; row < total && !key.empty(); ++row, key = key.subspan(2)) {
      own.key.push_back(cut(key, total));
    }
  }
  return batch;
}

}  // namespace foveal::parallel
