#include "parallel/traffic.h"

#include <algorithm>

#include "parallel/spans.h"

namespace foveal::parallel {
namespace {

/// How many rows of `run` lie below a global row.
int rows_below(const Run& run, int stride, int global) {
  const int ahead = std::max(global - run.global, 0);
  return std::min(run.rows, stride == 1 ? ahead : ceil_div(ahead, stride));
}

int last_row(const Run& run, int stride) { return run.global + (run.rows - 1) * stride; }

/// Calls `visit(interval, part)` for each part of a run that lies in an interval, for as long as it
/// returns true. Both lists ascend, so one pass over them finds all.
bool overlaps(const Runs& runs, int stride, const std::vector<Interval>& intervals,
              const auto& visit) {
  auto first = intervals.begin();
  for (const Run& run : runs) {
    while (first != intervals.end() && first->end <= run.global) ++first;
    const int last = last_row(run, stride);
    for (auto rows = first; rows != intervals.end() && rows->begin <= last; ++rows) {
      const int begin = rows_below(run, stride, rows->begin);
      const int end = rows_below(run, stride, rows->end);
      const Run part{run.local + begin, run.global + begin * stride, end - begin};
      if (begin < end && !visit(*rows, part)) return false;
    }
  }
  return true;
}

/// Collects the keys that the queries of one rank see.
struct Survey {
  const MaskRule& mask;
  int stride;
  std::vector<Interval> seen;

  void add(Interval keys) {
    if (keys.empty()) return;
    if (!seen.empty() && seen.back().begin <= keys.begin && keys.begin <= seen.back().end) {
      seen.back().end = std::max(seen.back().end, keys.end);
    } else {
      seen.push_back(keys);
    }
  }

  /// For the queries from global row `first` to `last`, both included.
  void add(Interval document, int first, int last) {
    const VisibleKeys final = mask.keys_seen_by(last, document, document);
    add(final.kept);
    // Each query sees its own key, so only stripes can leave gaps between their bands.
    for (int row = first;; row += stride) {
      const Interval band = mask.keys_seen_by(row, document, document).band;
      if (stride == 1 || band.end >= final.band.begin) return add({band.begin, final.band.end});
      add(band);
    }
  }

  void add(const std::vector<Interval>& documents, const Runs& runs) {
    overlaps(runs, stride, documents, [&](Interval document, const Run& queries) {
      add(document, queries.global, last_row(queries, stride));
      return true;
    });
  }

  std::vector<Interval> finish() {
    // Without kept keys, one batch row comes in order, and is merged already.
    if (std::ranges::is_sorted(seen, {}, &Interval::begin)) return std::move(seen);
    std::vector<Interval> all;
    all.swap(seen);
    std::ranges::sort(all, {}, &Interval::begin);
    for (const Interval keys : all) add(keys);
    return std::move(seen);
  }
};

}  // namespace

Traffic::Traffic(const Placement& placement, const Batch& batch, const MaskRule& mask)
    : placement_(placement) {
  if (!batch.spans.empty()) {
    seen_ = find_keys_seen(placement, batch, mask);
    return;
  }
  for (const Runs& runs : placement.held) {
    Survey survey{mask, placement.stride, {}};
    for (const std::vector<Interval>& documents : batch.documents) survey.add(documents, runs);
    seen_.push_back(survey.finish());
  }
}

Runs Traffic::needed(int receiver, int owner) const {
  const int stride = placement_.stride;
  const std::vector<Interval>& seen = seen_.at(receiver);
  const Runs& held = placement_.held.at(owner);
  Runs runs;
  runs.reserve(std::max(seen.size(), held.size()));
  overlaps(held, stride, seen, [&](Interval, const Run& keys) {
    append(runs, keys, stride);
    return true;
  });
  return runs;
}

std::vector<int> Traffic::distances() const {
  const int ranks = placement_.ranks();
  std::vector<int> found;
  for (int distance = 1; distance < ranks; ++distance) {
    for (int owner = 0; owner < ranks; ++owner) {
      const std::vector<Interval>& seen = seen_[(owner + distance) % ranks];
      const auto stop = [](Interval, const Run&) { return false; };
      if (overlaps(placement_.held[owner], placement_.stride, seen, stop)) continue;
      found.push_back(distance);
      break;
    }
  }
  return found;
}

MaskRule enclosing(const MaskRule& mask) {
  // Chunks and kept keys count from the start of a document, which can be any row.
  const i64 reach = mask.chunk > 0 ? mask.chunk - 1 : MaskRule::kUnbounded;
  return {.left = mask.keep_first > 0 ? MaskRule::kUnbounded : lesser(mask.left, reach),
          .right = greater(lesser(mask.right, reach), mask.keep_first - 1),
          .causal = mask.causal};
}

}  // namespace foveal::parallel
