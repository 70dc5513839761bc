// dq, dk and dv in one pass, with keys resident.
//
// Loads from shared memory bound this pass, and square patches need the fewest. So the waves first
// leave a tile's P^T and dS^T there, and then regroup: each makes a patch of dq, and keeps one of
// dk or of dv.
#include "gpu/portable/pipeline/scores.cuh"

namespace foveal::gpu::portable {
namespace {

static_assert(kDim == kDimV && !kTiling.score_operand_in_registers);

FOVEAL_DEVICE Tile<kTileRows> weights() { return {kLayout.weights}; }
FOVEAL_DEVICE Tile<kTileRows> ds() { return {kLayout.ds}; }

/// One wave's part of a gradient, where kWaves waves cover kHeight rows.
template <int kHeight, int kMostRows, int kWaves>
struct Patch {
  static constexpr int kRows = lesser(kHeight, kMostRows);
  static constexpr int kDown = kHeight / kRows;
  static constexpr int kColumns = kDim * kDown / kWaves;
  static_assert(kColumns % 16 == 0);

  FOVEAL_DEVICE static int row() { return wave_index() % kDown * kRows; }
  FOVEAL_DEVICE static int column() { return wave_index() % kWaves / kDown * kColumns; }

  Accumulator<kRows, kColumns> acc;
};

/// dq += dS K
FOVEAL_DEVICE void add_to_dq(const Params& params, const Work& work, Cursor cursor) {
  Patch<kTileRows, 32, kTiling.waves> dq;
  gemm_add<kBlockRows>(dq.acc, ds().transposed().from(dq.row()),
                       Tile<kDim>{kLayout.resident_scores}.transposed().from(dq.column()));
  const int first = cursor.first(work) + dq.row() + lane_row();
  const int real_rows = stream_end(params, work) - first;
  const u32 index =
      params.statistics_rows.index(work.batch * params.shape.q_rows + first, cursor.head);
  float* target =
      params.dq_accum.data + DqAccumulator::square_offset(index, dq.column() + lane_column(), kDim);
  FOVEAL_UNROLL
  for (int r = 0; r < dq.acc.kRowCount; ++r) {
    if (row_step(r) >= real_rows) break;
    FOVEAL_UNROLL
    for (int i = 0; i < dq.acc.kPerRow; i += 2) {
      add_pair(target + DqAccumulator::square_offset(row_step(r), column_step(i), kDim),
               dq.acc.at(r, i), dq.acc.at(r, i + 1));
    }
  }
}

FOVEAL_DEVICE void differentiate_keys(const Params& params, const Work& work) {
  const ScoreResident k(params, work, params.k, params.shape.dim);
  const ValueResident v(params, work, params.v, params.shape.dim_v);
  const bool makes_dk = wave_index() < kTiling.waves / 2;
  Patch<kBlockRows, 64, kTiling.waves / 2> own;

  each_tile(params, work, [&](Cursor cursor, Streamed tile, auto prefetch) {
    each_step(params, work, cursor, tile, [&](const Step& step, Streamed queries) {
      const auto share = [&](Tile<kTileRows> buffer, const Rounded<kStepRows>& values) {
        buffer.from(wave_origin(), queries.row).store(values);
      };
      if (step.mask.hides_all()) {
        share(weights(), {});
        return share(ds(), {});
      }
      Gradients gradients(step, k, v, queries, StreamedStatistics{queries});
      share(weights(), rounded(gradients.weights));
      share(ds(), rounded(gradients.ds));
    });
    __syncthreads();
    // The two halves go in opposite orders, so that one's copies and atomic additions fall among
    // the other's GEMMs.
    if (makes_dk) add_to_dq(params, work, cursor);
    prefetch();
    const Tile<kTileRows> left{makes_dk ? kLayout.ds : kLayout.weights};
    const Tile<kDim> right{(makes_dk ? kLayout.streamed_scores : kLayout.streamed_values) +
                           tile.stage_offset};
    gemm_add<kTileRows>(own.acc, left.from(own.row()), right.transposed().from(own.column()));
    if (!makes_dk) add_to_dq(params, work, cursor);
  });

  const float gain = kOptions.dropout ? params.gain : 1.0F;
  store_key_gradient(params, work, own.acc, makes_dk ? params.scale : gain,
                     makes_dk ? params.dk : params.dv,
                     makes_dk ? params.shape.dim : params.shape.dim_v, own.row(), own.column());
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks) void foveal_key_gradient(
    const __grid_constant__ Params params) {
  each_item(params, [&](const Work& work) { differentiate_keys(params, work); });
}

}  // namespace foveal::gpu::portable
