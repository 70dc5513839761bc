// Contiguous shards need the fewest remote keys, so they are the start. The busiest rank then swaps
// chunks with idle ones until the work is even. All arithmetic is on integers, so that every
// machine finds the same swaps.
#include "parallel/balance.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "parallel/spans.h"

namespace foveal::parallel {
namespace {

constexpr int kChunksPerRank = 16;  // At first. Chunks are halved while they are too coarse.
constexpr int kTileRows = 128;      // Chunks are whole GPU tiles, except in short inputs.
constexpr int kEvenPercent = 2;     // Above the mean. Going lower costs more traffic than it gains.
constexpr int kCoarsePercent = 4;

struct Share {
  i64 work = 0;
  int chunk = 0;

  bool operator<(const Share& other) const {
    return work != other.work ? work < other.work : chunk < other.chunk;
  }
};

/// Places in two ranks' shares, and the work that swapping them takes from the first rank.
struct Swap {
  std::size_t given = 0;
  std::size_t taken = 0;
  i64 moved = 0;
};

/// Each rank's rows are cut into chunks of one size. A shorter last one never moves.
class Deal {
 public:
  /// `by_row` is the work under the batch's spans, if it has any.
  Deal(const Batch& batch, const std::vector<i64>& by_row, int ranks, int rows, int chunk_rows)
      : rows_(rows),
        chunk_rows_(chunk_rows),
        per_rank_(ceil_div(rows, chunk_rows)),
        shares_(ranks),
        loads_(ranks) {
    const std::vector<i64> work =
        by_row.empty() ? causal_work(batch, ranks) : by_chunk(by_row, ranks);
    for (int chunk = 0; chunk < std::ssize(work); ++chunk) {
      const int rank = chunk / per_rank_;
      loads_[rank] += work[chunk];
      if (rows_of(chunk).size() == chunk_rows_) shares_[rank].push_back({work[chunk], chunk});
    }
    for (std::vector<Share>& shares : shares_) std::sort(shares.begin(), shares.end());
    mean_ = std::accumulate(loads_.begin(), loads_.end(), i64{0}) / ranks;
    // Each swap evens the loads, so this would end anyway. The limit bounds the time.
    for (std::size_t swaps = 0; swaps < work.size() && exceeds(kEvenPercent); ++swaps) {
      if (!relieve(static_cast<int>(std::ranges::max_element(loads_) - loads_.begin()))) break;
    }
  }

  [[nodiscard]] bool exceeds(int percent) const {
    return std::ranges::max(loads_) - mean_ > mean_ / 100 * percent;
  }

  [[nodiscard]] std::vector<Chunk> chunks() const {
    std::vector<Chunk> chunks(shares_.size() * per_rank_);
    for (int chunk = 0; chunk < std::ssize(chunks); ++chunk) {
      chunks[chunk] = {chunk / per_rank_, rows_of(chunk).size()};
    }
    for (int rank = 0; rank < std::ssize(shares_); ++rank) {
      for (const Share& share : shares_[rank]) chunks[share.chunk].rank = rank;
    }
    return chunks;
  }

 private:
  [[nodiscard]] Interval rows_of(int chunk) const {
    const int offset = chunk % per_rank_ * chunk_rows_;
    const int begin = chunk / per_rank_ * rows_ + offset;
    return {begin, begin + std::min(chunk_rows_, rows_ - offset)};
  }

  [[nodiscard]] int chunk_of(int row) const {
    return row / rows_ * per_rank_ + row % rows_ / chunk_rows_;
  }

  [[nodiscard]] std::vector<i64> by_chunk(const std::vector<i64>& by_row, int ranks) const {
    std::vector<i64> work(static_cast<std::size_t>(ranks) * per_rank_);
    for (int row = 0; row < std::ssize(by_row); ++row) work[chunk_of(row)] += by_row[row];
    return work;
  }

  /// The pairs that each chunk's queries see, over all batch rows.
  [[nodiscard]] std::vector<i64> causal_work(const Batch& batch, int ranks) const {
    const auto triangle = [](i64 rows) { return rows * (rows + 1) / 2; };
    std::vector<i64> work(static_cast<std::size_t>(ranks) * per_rank_);
    for (const std::vector<Interval>& documents : batch.documents) {
      for (const auto [begin, end] : documents) {
        for (int row = begin; row < end;) {
          const int chunk = chunk_of(row);
          const int next = std::min(end, rows_of(chunk).end);
          work[chunk] += triangle(next - begin) - triangle(row - begin);
          row = next;
        }
      }
    }
    return work;
  }

  /// The swap that leaves the two ranks most even. It moves nothing if none helps.
  [[nodiscard]] Swap best_swap(int busy, int idle) const {
    const std::vector<Share>& given = shares_[busy];
    const std::vector<Share>& taken = shares_[idle];
    const i64 gap = loads_[busy] - loads_[idle];
    Swap best;
    for (std::size_t i = 0, j = 0; i < given.size() && j < taken.size();) {
      const i64 moved = given[i].work - taken[j].work;
      if (std::abs(gap - 2 * moved) < std::abs(gap - 2 * best.moved)) best = {i, j, moved};
      ++(2 * moved < gap ? i : j);
    }
    return best;
  }

  /// Swaps with the idlest rank that can take some work, if there is one.
  bool relieve(int busy) {
    if (swap(busy, static_cast<int>(std::ranges::min_element(loads_) - loads_.begin())))
      return true;
    std::vector<int> others(loads_.size());
    std::iota(others.begin(), others.end(), 0);
    std::ranges::stable_sort(others, {}, [&](int rank) { return loads_[rank]; });
    return std::ranges::any_of(others, [&](int idle) { return swap(busy, idle); });
  }

  bool swap(int busy, int idle) {
    const auto [given, taken, moved] = best_swap(busy, idle);
    if (moved == 0) return false;
    const Share heavy = shares_[busy][given];
    replace(shares_[busy], given, shares_[idle][taken]);
    replace(shares_[idle], taken, heavy);
    loads_[busy] -= moved;
    loads_[idle] += moved;
    return true;
  }

  static void replace(std::vector<Share>& shares, std::size_t place, Share share) {
    shares.erase(shares.begin() + static_cast<std::ptrdiff_t>(place));
    shares.insert(std::lower_bound(shares.begin(), shares.end(), share), share);
  }

  int rows_;
  int chunk_rows_;
  int per_rank_;
  std::vector<std::vector<Share>> shares_;  ///< By rank, lightest first.
  std::vector<i64> loads_;
  i64 mean_ = 0;
};

}  // namespace

std::vector<Chunk> balance(const Batch& batch, int ranks, int rows) {
  if (rows == 0) return {};
  const auto by_row = batch.spans.empty() ? std::vector<i64>{} : count_keys_seen(batch);
  for (int wanted = ceil_div(rows, kChunksPerRank);; wanted /= 2) {
    const int chunk_rows = wanted < kTileRows ? wanted : wanted / kTileRows * kTileRows;
    const Deal deal(batch, by_row, ranks, rows, chunk_rows);
    if (wanted < 2 * kTileRows || !deal.exceeds(kCoarsePercent)) return deal.chunks();
  }
}

}  // namespace foveal::parallel
