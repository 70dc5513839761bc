#include "parallel/traffic.h"

#include <algorithm>

namespace foveal::parallel {
namespace {

/// How many rows of `run` lie below a global row.
int rows_below(const Run& run, int step, int global) {
  return global <= run.global ? 0 : std::min(run.rows, ceil_div(global - run.global, step));
}

/// Collects the keys that the queries of one rank see.
struct Survey {
  const MaskRule& mask;
  int step;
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
    for (int row = first;; row += step) {
      const Interval band = mask.keys_seen_by(row, document, document).band;
      if (step == 1 || band.end >= final.band.begin) return add({band.begin, final.band.end});
      add(band);
    }
  }

  void add(const std::vector<Interval>& documents, const Run& run) {
    auto document = std::ranges::upper_bound(documents, run.global, {}, &Interval::end);
    const int last = run.global + (run.rows - 1) * step;
    for (; document != documents.end() && document->begin <= last; ++document) {
      const int begin = rows_below(run, step, document->begin);
      const int end = rows_below(run, step, document->end);
      if (begin < end) add(*document, run.global + begin * step, run.global + (end - 1) * step);
    }
  }

  std::vector<Interval> finish() {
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
  for (const std::vector<Run>& runs : placement.held) {
    Survey survey{mask, placement.step, {}};
    for (const std::vector<Interval>& documents : batch.documents) {
      for (const Run& run : runs) survey.add(documents, run);
    }
    seen_.push_back(survey.finish());
  }
}

std::vector<Run> Traffic::needed(int receiver, int owner) const {
  const int step = placement_.step;
  const std::vector<Interval>& seen = seen_.at(receiver);
  std::vector<Run> runs;
  auto first = seen.begin();
  for (const Run& run : placement_.held.at(owner)) {
    while (first != seen.end() && first->end <= run.global) ++first;
    const int last = run.global + (run.rows - 1) * step;
    for (auto keys = first; keys != seen.end() && keys->begin <= last; ++keys) {
      const int begin = rows_below(run, step, keys->begin);
      const int end = rows_below(run, step, keys->end);
      append(runs, {run.local + begin, run.global + begin * step, end - begin}, step);
    }
  }
  return runs;
}

std::vector<int> Traffic::distances() const {
  const int ranks = placement_.ranks();
  std::vector<int> found;
  for (int distance = 1; distance < ranks; ++distance) {
    for (int owner = 0; owner < ranks; ++owner) {
      if (needed((owner + distance) % ranks, owner).empty()) continue;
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
