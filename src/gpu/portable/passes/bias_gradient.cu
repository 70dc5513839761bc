// dbias = P * (dO V^T - delta), summed over the axes along which the bias is broadcast.
//
// Each term of a tile of dbias is an item that streams one tile.
#include "gpu/common/bias_terms.cuh"
#include "gpu/portable/pipeline/scores.cuh"

namespace foveal::gpu::portable {
namespace {

static_assert(kBlockRows == BiasPlan::kBlockRows && kTiling.waves == BiasPlan::kKeySums &&
              kStepRows == kTileRows);

FOVEAL_DEVICE const Work& post(const Params& params, BiasTerm term, Cover cover) {
  __syncthreads();
  if (threadIdx.x == 0) {
    Work work{};
    work.tiles = 1;
    work.streamed_padding = kNoRow;  // Padding may stay, as no GEMM follows the mask.
    term.describe(params.shape, cover, work);
    current_work() = work;
  }
  __syncthreads();
  return current_work();
}

/// A left operand that stays in global memory. A term reads each of its elements only once.
class GlobalRows {
 public:
  FOVEAL_DEVICE GlobalRows(const Params& params, const Work& work, const View& view, int columns)
      : columns_(columns - lane_column()) {
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      rows_[r] = Place(params, work, block_row(r)).in<Element>(view) + lane_column();
    }
  }

  [[nodiscard]] FOVEAL_DEVICE Fragment left(int row, int column) const {
    Rounded<16> block;
    block.each_pair([&](u32& pair, int r, int i) {
      const int step = column + column_step(i);
      pair = step < columns_ ? __ldg(reinterpret_cast<const u32*>(rows_[r] + step)) : 0;
    });
    return block.left(row, 0);
  }

 private:
  const Element* rows_[kOwnRows];
  int columns_;
};

/// Neither registers nor shared memory hold a block's rows of a wide head.
template <class Usual>
FOVEAL_DEVICE auto resident(const Params& params, const Work& work, const View& view, int columns) {
  if constexpr (kDim > 256) {
    return GlobalRows(params, work, view, columns);
  } else {
    return Usual(params, work, view, columns);
  }
}

FOVEAL_DEVICE void add_term(const Params& params, const Work& work, Scores& sum) {
  const auto q = resident<ScoreResident>(params, work, params.q, params.shape.dim);
  const auto dout = resident<ValueResident>(params, work, params.dout, params.shape.dim_v);
  const ResidentStatistics statistics(params, work);
  each_tile(params, work, [&](Cursor cursor, Streamed keys) {
    const Step step(params, work, cursor, keys);
    if (step.mask.hides_all()) return;
    Gradients gradients(step, q, dout, keys, statistics);
    step.mask.fill_hidden(gradients.ds, 0.0F);
    sum.each([&](float& x, int r, int i) { x += gradients.ds.at(r, i); });
  });
}

FOVEAL_DEVICE void store(const Params& params, const Work& work, Scores& sum) {
  const BiasView& view = params.dbias;
  const int first = work.band_begin + lane_column();
  sum.each([&](float& x, int r, int i) {
    const Place query(params, work, block_row(r));
    const int key = first + column_step(i);
    if (!query.real || key >= params.shape.k_rows) return;
    const i64 row = view.offset(query.batch, query.head, query.row, 0);
    if (!params.ring_step.given()) {
      store_value(view.data, row + key * view.key_stride, kOptions.bias_bytes() == 4, x);
    } else if (const int global = params.ring_step.key_rows[key]; global != kNoRow) {
      atomicAdd(static_cast<float*>(view.data) + row + global * view.key_stride, x);
    }
  });
}

/// Each wave leaves the sum of its own rows.
FOVEAL_DEVICE void store_key_sums(const Params& params, const Work& work, Scores& sum) {
  float* sums = params.bias_plan.key_sums +
                BiasPlan::key_sums_row(params.shape, work.batch, work.head, wave_index());
  FOVEAL_UNROLL
  for (int i = 0; i < Scores::kPerRow; ++i) {
    float total = 0;
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) total += sum.at(r, i);
    total = sum_over(kColumnLanes, total);
    const int key = work.band_begin + lane_column() + column_step(i);
    if (lane_row() == 0 && key < params.shape.k_rows) sums[key] = total;
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks) void foveal_bias_gradient(
    const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  const BiasPlan& plan = params.bias_plan;
  const float start = *plan.faulty != 0 ? not_a_number() : 0.0F;
  const BiasTiles<kTileRows> tiles(params);
  for (u32 number = blockIdx.x;; number += gridDim.x) {
    const BiasTerm tile = tiles.tile(number);
    if (!tiles.exists(tile)) return;
    Scores sum;
    sum.each([&](float& x, int, int) { x = start; });
    for (int step = 0; step < tiles.steps(); ++step) {
      BiasTerm term = tiles.term(tile, step);
      const Cover cover = tiles.cover(term);
      for (; cover != Cover::none && term.head <= tiles.last_head(tile); ++term.head) {
        add_term(params, post(params, term, cover), sum);
      }
    }
    const Work& work = post(params, tile, Cover::none);
    if (plan.key_sums != nullptr) {
      store_key_sums(params, work, sum);
    } else {
      store(params, work, sum);
    }
  }
}

}  // namespace foveal::gpu::portable
