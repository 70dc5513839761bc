// The indexer, its gradient and its target. An item is one list of one query.
#include "cpu/indexer.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/add_order.h"
#include "cpu/passes.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace foveal::cpu {
namespace {

/// One thread's dot products: the heads that share a key head, against a tile of gathered keys.
template <class Real>
class ListWorker {
 public:
  ListWorker(const Arithmetic<Real>& steps, const Indexing& call)
      : steps_(steps),
        call_(call),
        heads_(call.shape.group()),
        dim_(call.shape.dim),
        q_(call.q, dim_, steps.codec),
        k_(call.k, dim_, steps.codec),
        queries_(Scratch<Real>::rows(heads_, dim_)),
        transposed_(Scratch<Real>::rows(dim_, heads_)),
        keys_(Scratch<Real>::rows(kTile, dim_)),
        dots_(Scratch<Real>::rows(kTile, heads_)),
        per_head_(heads_) {}

  [[nodiscard]] int heads() const { return heads_; }
  [[nodiscard]] Real per_head(int h) const { return per_head_[h]; }
  [[nodiscard]] Matrix<Real> queries() const { return queries_.from_row(0); }
  // Of the current tile.
  [[nodiscard]] Matrix<Real> keys() const { return keys_.from_row(0); }
  [[nodiscard]] Matrix<Real> dots() const { return dots_.from_row(0); }
  [[nodiscard]] Real& dot(int key, int h) const { return dots_.row(key)[h]; }
  [[nodiscard]] i64 number(int key) const { return numbers_.at(key); }

  void load_query(QueryList query, int kv_head) {
    place_ = {query.batch, query.row, kv_head};
    for (int h = 0; h < heads_; ++h) {
      q_.load(head(h), queries_.row(h));
      per_head_[h] = element<Real>(call_.per_head, head(h));
    }
    steps_.transpose(queries_.from_row(0), heads_, dim_, transposed_.from_row(0));
  }

  [[nodiscard]] Place head(int h) const {
    return {place_.batch, place_.row, place_.head * heads_ + h};
  }

  /// Gathers the keys row_of(n) for n in [0, count), but for Indexing::kNoKey. After each tile,
  /// calls visit() with its size. number() then gives each key's n.
  void each_tile(i64 count, const auto& row_of, const auto& visit) {
    for (i64 n = 0; n < count;) {
      int keys = 0;
      for (; n < count && keys < kTile; ++n) {
        const int row = row_of(n);
        if (row == Indexing::kNoKey) continue;
        k_.load({place_.batch, row, place_.head}, keys_.row(keys));
        numbers_.at(keys++) = n;
      }
      if (keys == 0) return;
      steps_.multiply({keys_.row(0), keys_.pitch(), 1, transposed_.from_row(0), dots_.from_row(0),
                       keys, heads_, dim_});
      visit(keys);
    }
  }

 private:
  static constexpr int kTile = 64;

  const Arithmetic<Real>& steps_;
  const Indexing& call_;
  int heads_, dim_;
  TensorRows<Real> q_, k_;
  Scratch<Real> queries_, transposed_, keys_, dots_;
  std::vector<Real> per_head_;
  std::array<i64, kTile> numbers_{};
  Place place_;
};

/// NaN stays.
template <class Real>
Real relu(Real x) {
  return x < 0 ? 0 : x;
}

template <class Real>
void find_top(ListWorker<Real>& work, const Indexing& call, QueryList query) {
  const Interval range = call.keys_of(query.batch, query.row);
  const int blocks = call.blocks_in(range);
  const int kept = std::min(blocks, call.count);
  std::vector<Real> scores(blocks);
  work.load_query(query, query.list);
  const auto row_of = [&](i64 n) { return call.key_row(range, n, call.last_in_block()); };
  work.each_tile(blocks, row_of, [&](int keys) {
    for (int i = 0; i < keys; ++i) {
      Real& score = scores[work.number(i)];
      for (int h = 0; h < work.heads(); ++h) score += work.per_head(h) * relu(work.dot(i, h));
    }
  });

  std::vector<int> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::nth_element(order.begin(), order.begin() + kept, order.end(), [&](int a, int b) {
    const Real x = scores[a];
    const Real y = scores[b];
    if (std::isnan(x) != std::isnan(y)) return std::isnan(x);
    return x > y || (!(x < y) && a < b);
  });
  std::sort(order.begin(), order.begin() + kept);
  for (int n = 0; n < call.count; ++n) {
    query.entry<int>(call.indices, n) = n < kept ? order[n] : -1;
    query.entry<Real>(call.per_entry, n) =
        n < kept ? scores[order[n]] : -std::numeric_limits<Real>::infinity();
  }
}

template <class Real>
void sum_weights(ListWorker<Real>& work, const Indexing& call, QueryList query, Real scale) {
  const Interval range = call.keys_of(query.batch, query.row);
  const auto row_of = [&](i64 n) {
    const auto offset = static_cast<int>(n & call.last_in_block());
    return call.key_row(range, query.block(call, n >> call.key_shift), offset);
  };
  for (int n = 0; n < call.count; ++n) query.entry<Real>(call.per_entry, n) = 0;
  const int kv_heads = call.shape.kv_heads / call.lists;
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    work.load_query(query, query.list * kv_heads + kv_head);
    work.each_tile(i64{call.count} << call.key_shift, row_of, [&](int keys) {
      for (int i = 0; i < keys; ++i) {
        Real sum = 0;
        for (int h = 0; h < work.heads(); ++h) {
          sum += std::exp(scale * work.dot(i, h) - work.per_head(h));
        }
        query.entry<Real>(call.per_entry, work.number(i) >> call.key_shift) += sum;
      }
    });
  }
}

/// Queries add to dk one after another, so its bits do not depend on the threads.
template <class Real>
class Gradient {
 public:
  Gradient(const Arithmetic<Real>& steps, const Indexing& call, AddOrder& order)
      : steps_(steps),
        call_(call),
        order_(order),
        work_(steps, call),
        dq_(call.dq, call.shape.dim, steps.codec),
        query_sums_(Scratch<Real>::rows(work_.heads(), call.shape.dim)),
        key_shares_(Scratch<Real>::rows(call.count, call.shape.dim)),
        dweights_(work_.heads()),
        rows_(call.count) {}

  void operator()(i64 item) {
    const QueryList query = QueryList::numbered(call_, item);
    const Interval range = call_.keys_of(query.batch, query.row);
    const int heads = work_.heads();
    const int dim = call_.shape.dim;
    const auto row_of = [&](i64 n) {
      return call_.key_row(range, query.block(call_, n), call_.last_in_block());
    };
    work_.load_query(query, query.list);
    query_sums_.clear_rows(0, heads);
    std::ranges::fill(dweights_, 0);
    int done = 0;
    work_.each_tile(call_.count, row_of, [&](int keys) {
      for (int i = 0; i < keys; ++i) {
        const Real dscore = query.entry<Real>(call_.per_entry, work_.number(i));
        rows_[done + i] = row_of(work_.number(i));
        for (int h = 0; h < heads; ++h) {
          Real& x = work_.dot(i, h);
          dweights_[h] += dscore * relu(x);
          x = x <= 0 ? 0 : dscore * work_.per_head(h);
        }
      }
      const Matrix<Real> dots = work_.dots();
      steps_.multiply({dots.data, 1, dots.pitch, work_.keys(), query_sums_.from_row(0), heads, dim,
                       keys, true});
      steps_.multiply({dots.data, dots.pitch, 1, work_.queries(), key_shares_.from_row(done), keys,
                       dim, heads});
      done += keys;
    });
    for (int h = 0; h < heads; ++h) {
      dq_.store(work_.head(h), query_sums_.row(h));
      element<Real>(call_.dweights, work_.head(h)) = dweights_[h];
    }
    order_.run(item, query.row > 0 ? item - 1 : -1, 1, [&] {
      for (int i = 0; i < done; ++i) {
        Real* sums = call_.dk.at<Real>(query.batch, rows_[i], query.list);
        steps_.add_row(key_shares_.row(i), dim, sums, call_.dk.column_stride);
      }
    });
  }

 private:
  const Arithmetic<Real>& steps_;
  const Indexing& call_;
  AddOrder& order_;
  ListWorker<Real> work_;
  TensorRows<Real> dq_;
  Scratch<Real> query_sums_, key_shares_;
  std::vector<Real> dweights_;
  std::vector<int> rows_;
};

template <class Real>
void run_in(const Arithmetic<Real>& steps, const Indexing& call, double scale, int threads) {
  const Shape& shape = call.shape;
  const i64 items = i64{shape.batch} * call.lists * shape.q_rows;
  if (call.pass == IndexerPass::backward) {
    const TensorRows<Real> dk(call.dk, shape.dim, steps.native);
    for_each_row(threads, shape.batch, shape.k_rows, [&](int batch, int row) {
      for (int head = 0; head < shape.kv_heads; ++head) dk.clear({batch, row, head});
    });
    AddOrder order(items);
    return for_each_item(threads, items, [&] { return Gradient<Real>(steps, call, order); });
  }
  for_each_item(threads, items, [&] {
    return [&, work = ListWorker<Real>(steps, call)](i64 item) mutable {
      const QueryList query = QueryList::numbered(call, item);
      if (call.pass == IndexerPass::top_keys) return find_top(work, call, query);
      sum_weights(work, call, query, static_cast<Real>(scale));
    };
  });
}

}  // namespace

void run(const Call& call, const Indexing& indexing, const Resources& resources) {
  with_arithmetic(*supported_instruction_sets().front(), call.dtype, [&](const auto& steps) {
    run_in(steps, indexing, call.scale, resources.threads);
  });
}

}  // namespace foveal::cpu
