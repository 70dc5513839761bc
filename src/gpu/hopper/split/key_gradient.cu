// dv = P^T dO and dk = scale * dS^T Q: one for each summer, or else one of them, split by columns.
// Where V lies in K, it can also be their sum that is split by columns.
#include "gpu/hopper/split/scorer.cuh"
#include "gpu/hopper/split/summer.cuh"

namespace foveal::gpu::hopper {
namespace {

class Scorer {
 public:
  FOVEAL_DEVICE explicit Scorer(const Params& params) : params_(params) {}

  FOVEAL_DEVICE void run() {
    each_item(shared_.queue, [&](u32 item, const Work& work) {
      QueryWalk walk(params_, work);
      options_.open(work);
      writer_.open(params_, work);
      products_.open(params_, item, work);
      options_.started(work);
#pragma unroll 1
      for (const u32 first = step_; walk.left() > 0; walk.advance(), ++step_)
        weigh(item, work, walk, step_ == first);
    });
  }

 private:
  FOVEAL_DEVICE void weigh(u32 item, const Work& work, const QueryWalk& walk, bool first) {
    Accumulator<kTileRows> scores;
    Accumulator<kTileRows> dp;
    options_.fetch_bias(walk.row(), walk.head());
    if constexpr (needs_dp(kPass)) {
      products_.start(scores, dp, item, step_, first);
    } else {
      products_.start(scores, item, step_, first);
    }
    TileStatistics queries(shared_.statistics(step_));
    options_.select(work, walk.tile(), step_, walk.head(), walk.listed());
    if constexpr (needs_dp(kPass)) {
      Products::await_scores(scores);
      options_.prepare(scores, queries);
      products_.finish(dp, item, step_, walk.left() == 1);
      options_.differentiate(scores, dp, queries);
    } else {
      products_.finish(scores, item, step_, walk.left() == 1);
      options_.weigh(scores, queries);
    }
    if constexpr (kTiling.merges_gradients())
      dp.each([&](float& x, int, int) { x *= params_.scale; });
    products_.look_ahead(step_);
    if constexpr (kPass != Pass::dk) shared_.weights.write(step_, 0, scores);
    Operand<kTileRows> ds;
    if constexpr (kPass != Pass::dv)
      ds = shared_.weights.write(step_, kPass == Pass::dk ? 0 : 1, dp);
    shared_.weights.publish(step_);
    writer_.store(params_, walk.tile(), walk.head(), ds);
  }

  const SplitLayout shared_{};
  const Params& params_;
  Products products_;
  DsWriter writer_;
  TileScores options_{params_, shared_.options};
  u32 step_ = 0;  // The streamed tile whose scores come next, counted over all items.
};

}  // namespace

extern "C" __global__ __cluster_dims__(kSplit.blocks)
    __launch_bounds__(kThreads, 1) void foveal_key_gradient(const __grid_constant__ Params params) {
  run_split<Scorer>(params);
}

}  // namespace foveal::gpu::hopper
