// How the kernels that quantise walk their operands. Nothing here depends on a warp's width.
#pragma once

#include "gpu/common/quantize.h"
#include "gpu/device/element.cuh"

namespace foveal::gpu {

/// A block's rows of one head of one operand.
class Slab {
 public:
  /// Heads vary fastest, so that blocks which run together read whole rows.
  FOVEAL_DEVICE Slab(const QuantizeParams& params, u32 block) : job(job_of(params, block)) {
    const u32 heads = job.source.heads;
    const u32 slabs = ceil_div(job.source.rows, kQuantizeRows);
    head = block % heads;
    batch = block / heads / slabs;
    first_row = block / heads % slabs * kQuantizeRows;
    rows = lesser<u32>(job.source.rows - first_row, kQuantizeRows);
  }

  /// For a pass that follows another over the same data, whose end is still in the cache.
  FOVEAL_DEVICE static Slab in_reverse(const QuantizeParams& params) {
    return {params, gridDim.x - 1 - blockIdx.x};
  }

  [[nodiscard]] FOVEAL_DEVICE i64 head_index() const {
    return i64{batch} * job.source.heads + head;
  }

  [[nodiscard]] FOVEAL_DEVICE e4m3::Grid grid() const {
    return {job.largest[head_index()], FOVEAL_FLOAT16 != 0};
  }

  /// Zeros for padding, and for rows past the end. T is the source's element.
  template <class T, class Vector>
  [[nodiscard]] FOVEAL_DEVICE Vector load(u32 row, u32 column) const {
    const u32 inside = first_row + lesser(row, rows - 1);
    const Vector values =
        *reinterpret_cast<const Vector*>(job.source.view.at<T>(batch, inside, head) + column);
    const bool real = job.real[i64{batch} * job.source.rows + inside];
    return real && row < rows ? values : Vector{};
  }

  /// Zero for padding, whose own may be NaN.
  [[nodiscard]] FOVEAL_DEVICE float block_scale(u32 row, u32 column) const {
    const float scale = job.source.blocks.at(batch, first_row + row, head, column);
    return job.real[i64{batch} * job.source.rows + first_row + row] ? scale : 0.0F;
  }

  template <class T, class Vector>
  FOVEAL_DEVICE void store(u32 row, u32 column, Vector values) const {
    *reinterpret_cast<Vector*>(job.target.at<T>(batch, first_row + row, head) + column) = values;
  }

  /// Calls visit(values, row, column) for the thread's share of the slab, eight columns at a time.
  template <class T, class Vector, class Visitor>
  FOVEAL_DEVICE void each(Visitor visit) const {
    constexpr int kInFlight = 4;
    u32 shift = 0;
    while (8 << shift < job.source.columns) ++shift;
    const u32 column = (threadIdx.x & ((1U << shift) - 1)) * 8;
    const u32 step = kQuantizeThreads >> shift;
    if (column >= static_cast<u32>(job.source.columns)) return;
    for (u32 row = threadIdx.x >> shift; row < rows; row += kInFlight * step) {
      Vector values[kInFlight];
      FOVEAL_UNROLL
      for (int i = 0; i < kInFlight; ++i) values[i] = load<T, Vector>(row + i * step, column);
      FOVEAL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (row + i * step < rows) visit(values[i], row + i * step, column);
      }
    }
  }

  const QuantizeJob& job;
  u32 batch, head, first_row, rows;

 private:
  /// Leaves `block` counted within the job.
  FOVEAL_DEVICE static const QuantizeJob& job_of(const QuantizeParams& params, u32& block) {
    int index = 0;
    while (block >= params.jobs[index].blocks) block -= params.jobs[index++].blocks;
    return params.jobs[index];
  }
};

}  // namespace foveal::gpu
