// From a tile of dot products to logits, weights and their gradients: the mask and score options.
// An option that is off leaves no code.
#pragma once

#include "gpu/kernels/hopper/bias_tile.cuh"
#include "gpu/kernels/hopper/masks.cuh"

namespace foveal::gpu::hopper {

/// It is built while the tensor cores compute the dot products, and needs none of them.
class TileScores {
 public:
  using Scores = Sums<kTileRows>;

  /// Resident queries against the keys from `first_key`.
  FOVEAL_DEVICE static TileScores of_keys(const Params& params, const Work& work, int first_key,
                                          const BiasTile& bias) {
    TileScores tile(params, TileMask::of_keys(params, work, first_key),
                    bias.values(params, {work, first_key, work.head}));
    const int head = work.head + (thread_row(0) & ((1 << params.fold_log2) - 1));
    const int rows[2] = {work.row + (thread_row(0) >> params.fold_log2),
                         work.row + (thread_row(1) >> params.fold_log2)};
    if constexpr (kOptions.alibi) {
      const int aligned[2] = {rows[0] + diagonal(params, work, rows[0]),
                              rows[1] + diagonal(params, work, rows[1])};
      tile.measure(head, aligned, first_key);
    }
    if constexpr (kOptions.dropout) {
      const u64 keys = params.dropout.key_stream();
      tile.draw(params.dropout.query_stream(keys, work.batch, head), rows, keys, first_key);
    }
    return tile;
  }

  /// Resident keys against the queries from `first_query`. With a bias, ALiBi or dropout these
  /// are of one head.
  FOVEAL_DEVICE static TileScores of_queries(const Params& params, const Work& work,
                                             int first_query, int head, const BiasTile& bias) {
    TileScores tile(params, TileMask::of_queries(params, work, first_query),
                    bias.values(params, {work, first_query, head}));
    const int rows[2] = {work.row + thread_row(0), work.row + thread_row(1)};
    if constexpr (kOptions.alibi) tile.measure(head, rows, first_query + work.diagonal);
    if constexpr (kOptions.dropout) {
      const u64 keys = params.dropout.key_stream();
      tile.draw(keys, rows, params.dropout.query_stream(keys, work.batch, head), first_query);
    }
    return tile;
  }

  /// Afterwards, params.scale2 times a score is its logit in base 2, and hidden ones are -inf.
  FOVEAL_DEVICE void to_logits(Scores& scores) const {
    BiasTile::Values::wait();
    scores.each([&](float& x, int half, int i) { x = with_terms(capped(x), half, i); });
    mask_.apply(scores);
  }

  [[nodiscard]] FOVEAL_DEVICE bool shows(int half, int i) const { return mask_.shows(half, i); }

  /// Zeroes the dropped weights. The gain of the others is left to the epilogue.
  FOVEAL_DEVICE void drop(Scores& weights) const {
    if constexpr (kOptions.dropout) fill_unless(kept_, weights, 0.0F);
  }

  // For the backward, each(visit) calls visit(half, i, the query's RowStatistics) for every score.

  /// Dot products to weights.
  template <class Each>
  FOVEAL_DEVICE void weigh(Scores& scores, Each each) const {
    to_logits(scores);
    each([&](int half, int i, RowStatistics row) {
      scores.at(half, i) = weight(scores.at(half, i), row);
    });
  }

  /// The part of differentiate() that needs no dP. The slope of a softcap needs its tanh, so there
  /// the weights have to wait.
  template <class Each>
  FOVEAL_DEVICE void prepare(Scores& scores, Each each) const {
    if constexpr (kThroughCap) {
      BiasTile::Values::wait();
      scores.each([&](float& x, int, int) { x = capped(x); });
    } else {
      weigh(scores, each);
    }
    scores.pin();
  }

  /// Leaves the weights in `scores`, and in `dp` the gradient of scale * dot, or of the bias.
  template <class Each>
  FOVEAL_DEVICE void differentiate(Scores& scores, Scores& dp, Each each) const {
    drop(dp);
    each([&](int half, int i, RowStatistics row) {
      float& x = scores.at(half, i);
      float& gradient = dp.at(half, i);
      gradient = kOptions.dropout ? fmaf(gradient, params_.gain, -row.delta) : gradient - row.delta;
      if constexpr (kThroughCap) {
        gradient *= fmaf(-x, x, 1.0F);
        x = weight(shows(half, i) ? with_terms(x, half, i) : -infinity(), row);
      }
      gradient *= x;
    });
  }

 private:
  static constexpr bool kThroughCap = kOptions.softcap && kPass != Pass::dbias;

  FOVEAL_DEVICE TileScores(const Params& params, TileMask mask, BiasTile::Values bias)
      : params_(params), mask_(mask), bias_(bias) {}

  /// Only the tiles of dbias span several documents.
  FOVEAL_DEVICE static int diagonal(const Params& params, const Work& work, int query) {
    if constexpr (kPass != Pass::dbias) return work.diagonal;
    const int last = params.shape.q_rows - 1;
    return __ldg(&params.diagonals[work.batch * params.shape.q_rows + lesser(query, last)]);
  }

  /// `rows` and `first_column` are counted on the same side.
  FOVEAL_DEVICE void measure(int head, const int (&rows)[2], int first_column) {
    slope_ = __ldg(params_.alibi + head);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      distance_[half] = static_cast<float>(first_column - rows[half] + thread_column());
    }
  }

  /// The eight lanes that hold the same columns share the hashing of them.
  FOVEAL_DEVICE void draw(u64 row_stream, const int (&rows)[2], u64 column_stream,
                          int first_column) {
    const u32 row_words[2] = {Dropout::word(row_stream, rows[0]),
                              Dropout::word(row_stream, rows[1])};
    const int my_column = first_column + thread_column() + column_step(lane_index() / 4);
    u32 my_word = 0;
    FOVEAL_UNROLL
    for (int i = 0; i < Scores::kPerRow; ++i) {
      if (i % 8 == 0) my_word = Dropout::word(column_stream, my_column + column_step(i));
      const u32 word = __shfl_sync(kAllLanes, my_word, i % 8 * 4 + lane_index() % 4);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (params_.dropout.keeps(row_words[half], word)) kept_[half] |= 1U << i;
      }
    }
    // Without this the compiler keeps a predicate for each bit, and runs out of registers.
    asm volatile("" : "+r"(kept_[0]), "+r"(kept_[1]));
  }

  [[nodiscard]] FOVEAL_DEVICE float capped(float dot) const {
    return kOptions.softcap ? fast_tanh(dot * params_.tanh_scale) : dot;
  }

  [[nodiscard]] FOVEAL_DEVICE float with_terms(float x, int half, int i) const {
    if constexpr (!kOptions.adds()) return x;
    x = kHasBias ? fmaf(x, params_.logit_scale, bias_.at(half, i)) : x * params_.logit_scale;
    if constexpr (!kOptions.alibi) return x;
    const float distance = fabsf(distance_[half] + static_cast<float>(column_step(i)));
    return fmaf(-slope_, distance, x);
  }

  [[nodiscard]] FOVEAL_DEVICE float weight(float logit, RowStatistics row) const {
    return fast_exp2(fmaf(logit, params_.scale2, -row.lse2));
  }

  const Params& params_;
  TileMask mask_;
  BiasTile::Values bias_;
  float slope_ = 0;
  float distance_[2] = {};
  u32 kept_[2] = {};
};

}  // namespace foveal::gpu::hopper
