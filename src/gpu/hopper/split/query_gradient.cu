// dq = scale * dS K, split by columns.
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
      const QueryPair queries{{stored_statistics(params_, {params_, work, 0}),
                               stored_statistics(params_, {params_, work, 1})}};
      options_.open(work);
      products_.open(params_, item, work);
      options_.started(work);
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, ++step_) {
        Accumulator<kTileRows> scores;
        Accumulator<kTileRows> dp;
        options_.fetch_bias(options_.upcoming(work, tile));
        products_.start(scores, dp, item, step_, tile == 0);
        options_.select(work, tile, step_);
        products_.finish(scores, item, step_, step_, tile == tiles - 1);
        dp.pin();
        options_.prepare(scores, queries);
        options_.differentiate(scores, dp, queries);
        products_.look_ahead(step_);
        shared_.weights.write(step_, 0, dp);
        shared_.weights.publish(step_);
      }
    });
  }

 private:
  const SplitLayout shared_{};
  const Params& params_;
  Products products_;
  TileScores options_{params_, shared_.options};
  u32 step_ = 0;  // The streamed tile whose scores come next, counted over all items.
};

}  // namespace

extern "C" __global__ __cluster_dims__(kSplit.blocks)
    __launch_bounds__(kThreads,
                      1) void foveal_query_gradient(const __grid_constant__ Params params) {
  run_split<Scorer>(params);
}

}  // namespace foveal::gpu::hopper
