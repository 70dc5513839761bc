// From a tile of dot products to logits, weights and their gradients: the mask and score options.
// An option that is off leaves no code.
#pragma once

#include "gpu/common/scores.cuh"
#include "gpu/hopper/pipeline/bias_tile.cuh"
#include "gpu/hopper/pipeline/columns.cuh"
#include "gpu/hopper/pipeline/gathered_masks.cuh"
#include "gpu/hopper/pipeline/listed_masks.cuh"

namespace foveal::gpu::hopper {

static_assert(Accumulator<kTileRows>::kPerRow <= 32, "a TileMask has one word for each row");

/// A ring step's rows need not be evenly spaced, so ALiBi reads each one's global position.
constexpr bool kListsPlaces = kOptions.alibi && kOptions.ring;

/// The shared memory of the score options and the mask.
struct OptionBuffers {
  FOVEAL_DEVICE constexpr explicit OptionBuffers(Arena& arena)
      : words(arena, kOptions.dropout),
        places(arena, kListsPlaces),
        bias(arena.take(BiasTile::kBytes)),
        intervals(arena.take(ItemMask::kBytes)) {}

  /// Fills them for the streamed tile from row `first`. The loader of the streamed Q or K calls
  /// this before it waits for that step's stage. `head` is used only where keys are resident.
  FOVEAL_DEVICE void fill(const Params& params, const Work& work, u32 step, int first,
                          int head = 0) const {
    if constexpr (kOptions.dropout || kListsPlaces) {
      constexpr bool kOfKeys = kTiling.queries_resident();
      u64 stream = kOptions.dropout ? params.dropout.key_stream() : 0;
      if (kOptions.dropout && !kOfKeys)
        stream = params.dropout.query_stream(stream, work.batch, head);
#pragma unroll 1
      for (int column = lane_index(); column < kTileRows; column += 32) {
        const int row =
            kOfKeys ? global_key(params, first + column) : global_query(params, first + column);
        if constexpr (kOptions.dropout) words.set(step, column, Dropout::word(stream, row));
        if constexpr (kListsPlaces) places.set(step, column, row);
      }
    }
  }

  WordPipeline words;   ///< Dropout's.
  WordPipeline places;  ///< Global rows.
  u32 bias;
  u32 intervals;
};

constexpr int kEarlyGroups = kTiling.early_groups;

template <bool kGathered>
struct MaskOfItem : ItemMask {
  using ItemMask::ItemMask;
};
template <>
struct MaskOfItem<true> : GatherMask {
  FOVEAL_DEVICE explicit MaskOfItem(u32) {}
};

/// A math thread's view of an item, and of its current tile.
class TileScores {
 public:
  using Scores = Accumulator<kTileRows>;

  FOVEAL_DEVICE TileScores(const Params& params, const OptionBuffers& buffers)
      : params_(params),
        word_stages_(buffers.words),
        place_stages_(buffers.places),
        item_mask_(buffers.intervals),
        bias_(params, buffers.bias) {}

  FOVEAL_DEVICE void open(const Work& work) {
    if constexpr (!kOptions.mask) item_mask_.open(params_, work);
    if constexpr (kByQueries) list_.open(params_, work);
    if constexpr (kHasBias) bias_.open(work);
  }

  /// After the item's first GEMM has started.
  FOVEAL_DEVICE void started(const Work& work) {
    if constexpr (!kOptions.mask) item_mask_.started(params_, work);
    if constexpr (kOptions.fp8) {
      const float scale = params_.fp8.q.at(work.batch, own_head(work)) *
                          params_.fp8.k.at(work.batch, work.kv_head) * first_factor();
      // Zero would make NaN of a hidden score.
      first_factor_ = scale < 0x1p-126F ? 0x1p-126F : scale;
    }
    if constexpr (kOptions.dropout) {
      u64 stream = params_.dropout.key_stream();
      if constexpr (kByQueries)
        stream = params_.dropout.query_stream(stream, work.batch, own_head(work));
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half)
        row_words_[half] = Dropout::word(stream, own_global_row(work, half));
    }
    if constexpr (kListsPlaces) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) own_places_[half] = aligned_row(work, half);
    }
  }

  /// Call once the previous tile's bias has been used, and as early as possible after that.
  FOVEAL_DEVICE void fetch_bias(int first, int head = 0) {
    if constexpr (kHasBias) bias_.fetch(first, head);
  }

  /// For fetch_bias(), where queries are resident: the first key of the tile that select() will get
  /// next.
  [[nodiscard]] FOVEAL_DEVICE int upcoming(const Work& work, int tile) const {
    if constexpr (!kHasBias) return 0;
    return kListsTiles ? list_.loaded(tile, kTileRows).row() : work.tile_begin(tile, kTileRows);
  }

  /// Moves to the item's next tile, where queries are resident.
  FOVEAL_DEVICE void select(const Work& work, int tile, u32 step) {
    const ListedTile listed =
        kListsTiles ? list_.loaded(tile, kTileRows) : ListedTile::with_edges(work.band_begin);
    list_.load(tile + 1);
    if constexpr (kPrecise)
      first_key_ = kListsTiles ? listed.row() : work.tile_begin(tile, kTileRows);
    select(work, tile, step, 0, listed);
  }

  /// Moves to any tile. `head` counts only where keys are resident; with ALiBi or decoded operands
  /// it is the tile's only one. `listed` counts only with a UserMask.
  FOVEAL_DEVICE void select(const Work& work, int tile, u32 step, int head, ListedTile listed) {
    if constexpr (kOptions.mask) {
      mask_ = EdgeMask::of(params_, work, listed, head);
    } else {
      mask_ = item_mask_.of_tile(params_, work, tile);
    }
    words_ = word_stages_[step];
    places_ = place_stages_[step];
    if constexpr (kOptions.decoded) {
      mantissas_ = {params_.fp8, kPass, work.batch, kByQueries ? own_head(work) : head,
                    work.kv_head};
    }
    if constexpr (kOptions.alibi)
      slope_ = __ldg(params_.alibi + (kByQueries ? own_head(work) : head));
    if constexpr (kOptions.alibi && !kListsPlaces) {
      const int first =
          (kOptions.mask ? listed.row() : work.tile_begin(tile, kTileRows)) + thread_column();
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        distance_[half] = static_cast<float>(first - static_cast<int>(aligned_row(work, half)));
      }
    }
  }

  /// Before to_logits(): raises each row's `top` to its largest visible dot product.
  FOVEAL_DEVICE void raise_to_dots(Scores& dots, float (&top)[2]) const {
    mask_.fill_hidden(dots, -infinity());
    if constexpr (kHasBias) {
      BiasTile::wait();
      bias_.each(dots, [&](float dot, float term, int half, int) {
        if (term != -infinity()) top[half] = fmaxf(top[half], dot);
      });
    } else {
      dots.each([&](float dot, int half, int) { top[half] = fmaxf(top[half], dot); });
    }
  }

  /// Afterwards, scale2() times a score is its logit in base 2, and hidden ones are -inf.
  FOVEAL_DEVICE void to_logits(Scores& scores) const {
    scores.each([&](float& x, int, int) { x = capped(x); });
    if constexpr (kHasBias) {
      BiasTile::wait();
      bias_.each(scores, [&](float& x, float term, int, int) { x = score().with_bias(x, term); });
    }
    scores.each([&](float& x, int half, int i) {
      if constexpr (kOptions.alibi) {
        x = score().with_alibi(kHasBias ? x : score().with_bias(x, 0.0F), slope_,
                               distance(half, i));
      }
    });
    mask_.fill_hidden(scores, -infinity());
  }

  [[nodiscard]] FOVEAL_DEVICE float scale2() const {
    return kOptions.fp8 && !kOptions.softcap && !kOptions.adds() ? first_factor_ : params_.scale2;
  }

  FOVEAL_DEVICE void zero_hidden(Scores& values) const { mask_.fill_hidden(values, 0.0F); }

  /// Zeroes the dropped weights. The gain of the others is left to the epilogue.
  FOVEAL_DEVICE void drop(Scores& weights) const {
    weights.each([&](float& x, int half, int i) { x = keeps(half, i) ? x : 0.0F; });
  }

  [[nodiscard]] FOVEAL_DEVICE bool masks(int tile) const { return item_mask_.hides_in(tile); }

  // In the backward, `queries` gives the lse2(half, i) and delta(half, i) of every score.

  /// Turns dot products into softmax weights, and applies dropout.
  FOVEAL_DEVICE void weigh(Scores& scores, const auto& queries) const {
    to_logits(scores);
    scores.each([&](float& x, int half, int i) { x = weight(x, queries.lse2(half, i)); });
    drop(scores);
  }

  /// The part of differentiate() that overlaps dP's GEMM. A softcap's derivative needs the tanh, so
  /// with one this stops at the tanh.
  FOVEAL_DEVICE void prepare(Scores& scores, auto& queries) const {
    if constexpr (kThroughCap) {
      if constexpr (kHasBias) BiasTile::wait();
      scores.each([&](float& x, int, int) { x = capped(x); });
    } else {
      to_logits(scores);
      queries.load_ahead();
      scores.each([&](float& x, int half, int i) {
        if (i < 4 * kEarlyGroups) x = weight(x, queries.lse2(half, i));
      });
    }
    scores.pin();
  }

  /// Leaves the kept weights in `scores`, and in `dp` the gradient of scale * dot, or of the bias.
  ///
  /// Pass::precise_dq gets Score::precise_terms() of all weights instead, with `sums` for each row.
  /// Decoded keys' mantissa is then left to the caller.
  FOVEAL_DEVICE void differentiate(Scores& scores, Scores& dp, const auto& queries,
                                   float* sums = nullptr) const {
    scores.each([&](float& x, int half, int i) {
      const bool kept = keeps(half, i);
      const float delta = queries.delta(half, i);
      float& gradient = dp.at(half, i);
      gradient =
          kOptions.dropout ? fmaf(gradient, kept ? params_.gain : 0.0F, -delta) : gradient - delta;
      const float slope = kThroughCap ? Score::derivative(x) : 1.0F;
      if constexpr (kThroughCap) {
        if constexpr (!kPrecise) gradient *= slope;
        x = kMasksLast || mask_.shows(half, i) ? with_terms(x, half, i) : -infinity();
      }
      if (kThroughCap || i >= 4 * kEarlyGroups) x = weight(x, queries.lse2(half, i));
      if constexpr (kPrecise) {
        score().precise_terms(slope, x, gradient, sums[half]);
      } else {
        gradient *= kOptions.decoded ? x * mantissas_.of_gradient : x;
        if (!kept) x = 0;
      }
    });
    if constexpr (kMasksLast) {
      zero_hidden(scores);
      zero_hidden(dp);
    }
  }

  /// Of the current tile, in Pass::precise_dq.
  [[nodiscard]] FOVEAL_DEVICE int first_key() const { return first_key_; }

  static constexpr bool kThroughCap = kOptions.softcap && kPass != Pass::dbias;

 private:
  static constexpr bool kByQueries = kTiling.queries_resident();
  /// The fused pass has no registers to test the mask between a softcap and the exponentials.
  static constexpr bool kMasksLast = kThroughCap && kPass == Pass::dq_dk_dv;

  /// The first factor applied to a dot product. With FP8, the scales of q and k are folded into it.
  [[nodiscard]] FOVEAL_DEVICE float first_factor() const {
    if constexpr (kOptions.softcap) return params_.tanh_scale;
    return kOptions.adds() ? params_.logit_scale : params_.scale2;
  }

  [[nodiscard]] FOVEAL_DEVICE Score score() const {
    return score_function(kOptions, kOptions.fp8 ? first_factor_ : params_.tanh_scale,
                          kOptions.fp8 && !kOptions.softcap ? first_factor_ : params_.logit_scale);
  }

  [[nodiscard]] FOVEAL_DEVICE int own_row(const Work& work, int half) const {
    return work.row + (thread_row(half) >> (kByQueries ? params_.fold_log2 : 0));
  }

  [[nodiscard]] FOVEAL_DEVICE int own_global_row(const Work& work, int half) const {
    const int row = own_row(work, half);
    return kByQueries ? global_query(params_, row) : global_key(params_, row);
  }

  /// The streamed row at the same position as the thread's resident one. Wraps around for kNoRow.
  [[nodiscard]] FOVEAL_DEVICE u32 aligned_row(const Work& work, int half) const {
    const u32 row = own_global_row(work, half);
    return kByQueries ? row + diagonal(work, own_row(work, half)) : row - work.diagonal;
  }

  [[nodiscard]] FOVEAL_DEVICE int own_head(const Work& work) const {
    return work.head + (thread_row(0) & ((1 << params_.fold_log2) - 1));
  }

  /// Only the tiles of dbias span several documents.
  [[nodiscard]] FOVEAL_DEVICE int diagonal(const Work& work, int query) const {
    if constexpr (kPass != Pass::dbias) return work.diagonal;
    const int rows = params_.shape.q_rows;
    return __ldg(&params_.diagonals[work.batch * rows + lesser(query, rows - 1)]);
  }

  [[nodiscard]] FOVEAL_DEVICE bool keeps(int half, int i) const {
    return !kOptions.dropout || params_.dropout.keeps(row_words_[half], words_.at(i));
  }

  [[nodiscard]] FOVEAL_DEVICE float capped(float dot) const {
    if constexpr (kOptions.decoded) dot *= mantissas_.of_scores;
    return score().capped(dot);
  }

  [[nodiscard]] FOVEAL_DEVICE float distance(int half, int i) const {
    return kListsPlaces ? static_cast<float>(static_cast<int>(places_.at(i) - own_places_[half]))
                        : distance_[half] + static_cast<float>(column_step(i));
  }

  /// What to_logits() does between the cap and the mask, for one score.
  [[nodiscard]] FOVEAL_DEVICE float with_terms(float x, int half, int i) const {
    if constexpr (!kOptions.adds()) return x;
    return score().logit(x, kHasBias ? bias_.at(half, i) : 0.0F, slope_, distance(half, i));
  }

  [[nodiscard]] FOVEAL_DEVICE float weight(float logit, float lse2) const {
    return fast_exp2(fmaf(logit, params_.scale2, -lse2));
  }

  const Params& params_;
  const WordPipeline word_stages_;
  const WordPipeline place_stages_;
  MaskOfItem<kGathers> item_mask_;
  ListReader list_;
  BiasTile bias_;
  u32 row_words_[2] = {};
  u32 own_places_[2] = {};
  float first_factor_ = 0;

  // Of the current tile.
  int first_key_ = 0;
  TileMask mask_{};
  ColumnValues<u32> words_{};
  ColumnValues<u32> places_{};
  Mantissas mantissas_;
  float slope_ = 0;
  float distance_[2] = {};
};

}  // namespace foveal::gpu::hopper
