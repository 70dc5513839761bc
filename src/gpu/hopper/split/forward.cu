// out = softmax(Q K^T) V, split by columns.
#include "gpu/hopper/passes/epilogue.cuh"
#include "gpu/hopper/split/scorer.cuh"
#include "gpu/hopper/split/summer.cuh"

namespace foveal::gpu::hopper {
namespace {

class Scorer {
 public:
  FOVEAL_DEVICE explicit Scorer(const Params& params) : params_(params) {}

  FOVEAL_DEVICE void run() {
    each_item(shared_.queue, [&](u32 item, const Work& work) {
      const int tiles = uniform(work.tiles);
      options_.open(work);
      products_.open(params_, item, work);
      options_.started(work);
      top_dots_[0] = top_dots_[1] = -infinity();
      weigh<true>(item, work, 0, tiles);
      for (int tile = 1; tile < tiles; ++tile) weigh<false>(item, work, tile, tiles);

      Epilogue epilogue(params_);
      epilogue.write_statistics(work, softmax_, top_dots_);
      const u32 use = use_of(item, step_);
      shared_.weights.wait_empty(use);
      if (thread_column() == 0) shared_.weights.factors(use) = epilogue.factors();
      shared_.weights.publish(use);
    });
  }

 private:
  template <bool kFirst>
  FOVEAL_DEVICE void weigh(u32 item, const Work& work, int tile, int tiles) {
    Accumulator<kTileRows> scores;
    const u32 use = use_of(item, step_);
    options_.fetch_bias(options_.upcoming(work, tile));
    products_.start(scores, item, step_, kFirst);
    options_.select(work, tile, step_);
    products_.finish(scores, item, step_, tile == tiles - 1);
    if constexpr (kOptions.raw) options_.raise_to_dots(scores, top_dots_);
    options_.to_logits(scores);
    float rescale[2] = {1, 1};
    if constexpr (kFirst) {
      softmax_.start(scores, options_.scale2(), ping_pong_);
    } else {
      softmax_.extend(scores, options_.scale2(), rescale, ping_pong_);
    }
    if (thread_column() == 0) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) shared_.weights.factors(use).own[half] = rescale[half];
    }
    options_.drop(scores);
    products_.look_ahead(step_);
    shared_.weights.write(use, 0, scores);
    shared_.weights.publish(use);
    ++step_;
  }

  const SplitLayout shared_{};
  const Params& params_;
  const PingPong ping_pong_{0};
  Products products_;
  TileScores options_{params_, shared_.options};
  u32 step_ = 0;  // The streamed tile whose scores come next, counted over all items.
  Softmax softmax_;
  float top_dots_[2];  // For Options::raw.
};

}  // namespace

extern "C" __global__ __cluster_dims__(kSplit.blocks)
    __launch_bounds__(kThreads, 1) void foveal_forward(const __grid_constant__ Params params) {
  run_split<Scorer>(params);
}

}  // namespace foveal::gpu::hopper
