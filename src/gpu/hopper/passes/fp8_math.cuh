// The forward's math warps where both GEMMs are in e4m3.
#pragma once

#include "gpu/hopper/passes/epilogue.cuh"
#include "gpu/hopper/passes/fp8_softmax.cuh"
#include "gpu/hopper/passes/fp8_values.cuh"
#include "gpu/hopper/pipeline/tile_scores.cuh"

namespace foveal::gpu::hopper {

/// With e4m3 operands, wgmma's accumulator keeps 14 bits and truncates every term to them. A long
/// row would lose its small terms, so wgmma sums one tile, and the CUDA cores add that in fp32.
///
/// The softmax takes longer than the GEMMs, so a warp must never wait for those. Two accumulators
/// swap roles with every tile, also from one item to the next:
///
///     own     maximum of tile t   weights of t      values of t
///     other   values of t - 1     scores of t + 1   maximum of t + 1
template <class Layout>
class Fp8Math {
 public:
  FOVEAL_DEVICE Fp8Math(const Params& params, int warpgroup)
      : params_(params), q_(shared_.q.copy(warpgroup)) {}

  FOVEAL_DEVICE void run() {
    tiles_ = shared_.queue.await(item_);
    if (tiles_ == 0) return;
    Scores even;
    Scores odd;
    q_.open(item_);
    q_.multiply(even, item_, shared_.k.acquire(step_));
    commit_gemm();  // In place of the values before the first tile.
    while (true) {
      if (!step(even, odd)) return drain(even);
      if (!step(odd, even)) return drain(odd);
    }
  }

 private:
  using Scores = Accumulator<kTileRows>;
  using Maxima = Fp8Softmax::Maxima;

  /// Processes a tile, and returns whether another follows. All rare cases lie behind two branches.
  FOVEAL_DEVICE bool step(Scores& own, Scores& other) {
    await<1>(own);
    float scale2 = 0;  // Of a new item. A member would hold a register through the main loop.
    if (options_.masks(tile_) || tile_ == 0) mask(own, scale2);

    const bool has_keys = shared_.k.is_full(step_ + 1);
    const bool has_values = shared_.v.is_full(step_);
    const Maxima maxima = softmax_.quick_maxima(own);
    const bool inner = (tile_ != 0) & (tile_ + 1 != tiles_);
    Fp8Softmax::Scaling scaling = Fp8Softmax::usual_scaling(maxima);
    if (!__all_sync(kAllLanes, softmax_.is_usual(maxima) & has_keys & has_values & inner)) {
      if (tile_ == 0) restart(other, scale2);
      shared_.v.wait_full(step_);
      scaling = softmax_.scaling(own, without_outliers(own, other));
      if (tile_ + 1 == tiles_) next_item();
      if (tiles_ != 0) shared_.k.wait_full(step_ + 1);
    }

    float rescale[2];
    softmax_.weigh(own, scaling, rescale, [&](float sum) {
      add_values(other);
      // Naming the sum makes ptxas put its exponentials between those additions.
      shared_.v.release_if(step_ - 1, (step_ > 0) & (__float_as_uint(sum) != kNoResult));
      shared_.k.release(step_);
      q_.multiply(other, item_, shared_.k.tile(step_ + 1));  // Never read after the last tile.
    });
    rescale_[0] = rescale[0];
    rescale_[1] = rescale[1];
    weights_.round_from(own);
    multiply(own, weights_, shared_.v.tile(step_));
    ++tile_;
    ++step_;
    return tiles_ != 0;
  }

  FOVEAL_DEVICE void mask(Scores& scores, float& scale2) {
    const Work& work = shared_.queue[item_];
    if (tile_ == 0) {
      q_.started(item_);
      options_.open(work);
      options_.started(work);
      scale2 = options_.scale2();
    }
    options_.select(work, tile_, step_);
    options_.to_logits(scores);
  }

  FOVEAL_DEVICE void add_values(Scores& values) {
    await<0>(values);
    out_.each(
        [&](float& sum, int half, int i) { sum = fmaf(sum, rescale_[half], values.at(half, i)); });
    out_.pin();
  }

  /// Adds the tile's outliers to the output without the tensor cores: each one's row of V stands in
  /// for the pending P V in `values`. Returns the maxima of the remaining keys.
  FOVEAL_DEVICE Maxima without_outliers(Scores& scores, Scores& values) {
    constexpr int kMostOutliers = 4;  // As many keys as a pair of lanes holds side by side.
    const float least[2] = {softmax_.least_that_matters(0), softmax_.least_that_matters(1)};
#pragma unroll 1
    for (int taken = 0;; ++taken) {
      const Maxima maxima = softmax_.exact_maxima(scores);
      const bool found[2] = {maxima.has_outlier(0, least[0]), maxima.has_outlier(1, least[1])};
      if (!__any_sync(kAllLanes, found[0] | found[1]) || taken == kMostOutliers) return maxima;
      add_values(values);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto outlier = softmax_.take_outlier(scores, half, maxima.top[half], found[half]);
        shared_.v.tile(step_).read_scaled(outlier.key, outlier.weight, values, half);
        rescale_[half] = outlier.rescale;
      }
      values.pin();
    }
  }

  /// Finishes the item before item_, and leaves zeros as the pending P V.
  FOVEAL_DEVICE void restart(Scores& values, float scale2) {
    add_values(values);
    if (item_ > 0) write_results();
    out_.clear();
    softmax_.restart(scale2);
    values.clear();
    values.pin();
    rescale_[0] = rescale_[1] = 0;
  }

  FOVEAL_DEVICE void next_item() {
    q_.used(item_, true);
    tile_ = -1;
    tiles_ = shared_.queue.await(++item_);
    if (tiles_ != 0) q_.open(item_);
  }

  FOVEAL_DEVICE void drain(Scores& values) {
    add_values(values);
    write_results();
  }

  FOVEAL_DEVICE void write_results() {
    Epilogue epilogue(params_);
    epilogue.write_statistics(shared_.queue[item_ - 1], softmax_);
    epilogue.write_output(shared_.queue[item_ - 1], out_);
    shared_.queue.release(item_ - 1);
  }

  const Layout shared_{};
  const Params& params_;
  Resident<decltype(Layout::q), kKeyColumns, kTiling.score_operand_in_registers> q_;
  TileScores options_{params_, shared_.options};
  u32 item_ = 0;
  u32 step_ = 0;  // The streamed tile, counted over all items.
  int tile_ = 0;
  int tiles_ = 0;
  Fp8Softmax softmax_;
  Fp8Weights weights_;
  Accumulator<kDimV> out_;
  float rescale_[2] = {};  // Brings out_ to the reference of the pending P V.
};

}  // namespace foveal::gpu::hopper
