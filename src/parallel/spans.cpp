// Both sweep over the queries in order. A key is *open* for the queries in its range, so a query
// sees the open keys in at most four intervals. No pair is ever visited, whatever the spans are.
#include "parallel/spans.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>

namespace foveal::parallel {
namespace {

/// The documents and spans of one batch row.
class Sight {
 public:
  Sight(const Batch& batch, std::size_t row)
      : spans_(batch.spans[batch.spans.size() > 1 ? row : 0]),
        total_(batch.total),
        document_of_(batch.total) {
    for (const Interval rows : batch.documents[batch.documents.size() > 1 ? row : 0]) {
      std::fill_n(document_of_.begin() + rows.begin, rows.size(), rows);
    }
  }

  [[nodiscard]] Interval queries_of(int key) const {
    return spans_.key.empty() ? Interval{0, total_} : spans_.key[key];
  }

  /// All keys, by one end of their ranges.
  [[nodiscard]] std::vector<int> keys_by(int Interval::*end) const {
    std::vector<int> places(total_ + 2);
    for (int key = 0; key < total_; ++key) ++places[queries_of(key).*end + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    std::vector<int> keys(total_);
    for (int key = 0; key < total_; ++key) keys[places[queries_of(key).*end]++] = key;
    return keys;
  }

  /// Visits disjoint intervals: the keys that a query sees if they are open.
  void for_keys_of(int query, const MaskRule& mask, const auto& visit) const {
    if (query >= total_ || document_of_[query].empty()) return;
    const VisibleKeys shown = mask.keys_seen_by(query, document_of_[query], document_of_[query]);
    const auto within = [&](Interval range) {
      for (const Interval keys : {shown.kept, shown.band}) {
        const Interval both{greater(keys.begin, range.begin), lesser(keys.end, range.end)};
        if (both.begin < both.end) visit(both);
      }
    };
    if (spans_.query.empty()) return within({0, total_});
    for (const Interval range : spans_.query[query]) within(range);
  }

 private:
  const Spans& spans_;
  int total_;
  std::vector<Interval> document_of_;  ///< Empty on padding.
};

std::size_t batch_rows(const Batch& batch) {
  return batch.documents.empty() ? 0 : greater(batch.documents.size(), batch.spans.size());
}

/// Counts keys in intervals: a Fenwick tree.
class KeyCounts {
 public:
  explicit KeyCounts(int keys) : sums_(keys + 1) {}

  void add(int key, int count) {
    for (i64 node = key + 1; node < std::ssize(sums_); node += node & -node) sums_[node] += count;
  }

  [[nodiscard]] int in(Interval keys) const { return below(keys.end) - below(keys.begin); }

 private:
  [[nodiscard]] int below(int key) const {
    int sum = 0;
    for (int node = key; node > 0; node &= node - 1) sum += sums_[node];
    return sum;
  }

  std::vector<int> sums_;
};

/// A bit for each key. Each level above has a bit for each word that has any, up to a single word.
class KeySet {
 public:
  explicit KeySet(int keys) : none_(keys) {
    do {
      keys /= kBits;
      levels_.emplace_back(keys + 1);
    } while (keys > 0);
  }

  void insert(unsigned index) {
    for (auto& words : levels_) {
      words[index / kBits] |= bit(index);
      index /= kBits;
    }
  }

  void erase(unsigned index) {
    for (auto& words : levels_) {
      words[index / kBits] &= ~bit(index);
      index /= kBits;
      if (words[index] != 0) return;
    }
  }

  /// The first key from this one on, or else the count of all keys.
  [[nodiscard]] int first_from(unsigned index) const {
    for (std::size_t level = 0; level < levels_.size() && index / kBits < levels_[level].size();
         ++level, index = index / kBits + 1) {
      const std::uint64_t rest = levels_[level][index / kBits] >> (index % kBits);
      if (rest == 0) continue;
      index += std::countr_zero(rest);
      while (level > 0) index = index * kBits + std::countr_zero(levels_[--level][index]);
      return static_cast<int>(index);
    }
    return none_;
  }

 private:
  static constexpr int kBits = 64;

  static std::uint64_t bit(unsigned index) { return std::uint64_t{1} << (index % kBits); }

  int none_;
  std::vector<std::vector<std::uint64_t>> levels_;
};

std::vector<Interval> intervals_of(const std::vector<bool>& marked) {
  std::vector<Interval> found;
  for (int row = 0; row < std::ssize(marked); ++row) {
    if (!marked[row]) continue;
    if (found.empty() || found.back().end < row) found.push_back({row, row});
    ++found.back().end;
  }
  return found;
}

}  // namespace

std::vector<i64> count_keys_seen(const Batch& batch) {
  const MaskRule mask{.causal = !batch.spans.front().key.empty()};
  std::vector<i64> counts(batch.total);
  for (std::size_t row = 0; row < batch_rows(batch); ++row) {
    const Sight sight(batch, row);
    const std::vector<int> opening = sight.keys_by(&Interval::begin);
    const std::vector<int> closing = sight.keys_by(&Interval::end);
    KeyCounts open(batch.total);
    for (int query = 0, opened = 0, closed = 0; query < batch.total; ++query) {
      while (opened < batch.total && sight.queries_of(opening[opened]).begin <= query) {
        open.add(opening[opened++], 1);
      }
      while (closed < batch.total && sight.queries_of(closing[closed]).end <= query) {
        open.add(closing[closed++], -1);
      }
      sight.for_keys_of(query, mask, [&](Interval keys) { counts[query] += open.in(keys); });
    }
  }
  return counts;
}

std::vector<std::vector<Interval>> find_keys_seen(const Placement& placement, const Batch& batch,
                                                  const MaskRule& mask) {
  std::vector seen(placement.ranks(), std::vector<bool>(batch.total));
  for (std::size_t row = 0; row < batch_rows(batch); ++row) {
    const Sight sight(batch, row);
    const std::vector<int> opening = sight.keys_by(&Interval::begin);
    for (int rank = 0; rank < placement.ranks(); ++rank) {
      KeySet unmet(batch.total);  // Keys that have opened, and that no query has reached since.
      auto next = opening.begin();
      const auto attend = [&](int query) {
        for (; next != opening.end() && sight.queries_of(*next).begin <= query; ++next) {
          if (query < sight.queries_of(*next).end) unmet.insert(*next);
        }
        sight.for_keys_of(query, mask, [&](Interval keys) {
          for (int key = unmet.first_from(keys.begin); key < keys.end;
               key = unmet.first_from(key)) {
            unmet.erase(key);
            if (query < sight.queries_of(key).end) seen[rank][key] = true;
          }
        });
      };
      for (const Run& run : placement.held[rank]) {
        for (int i = 0; i < run.rows; ++i) attend(run.global + i * placement.stride);
      }
    }
  }
  std::vector<std::vector<Interval>> found(seen.size());
  std::ranges::transform(seen, found.begin(), intervals_of);
  return found;
}

}  // namespace foveal::parallel
