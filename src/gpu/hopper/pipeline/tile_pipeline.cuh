// Multi-stage pipelines of tiles in shared memory, which TMA fills.
#pragma once

#include "gpu/hopper/pipeline/tile.cuh"

namespace foveal::gpu::hopper {

/// Where a tile starts in a tensor.
struct Origin {
  int batch;
  int row;
  int head;
  int column = 0;
};

/// A loader calls this while it waits for its first item, so that TMA finds the map in its cache.
FOVEAL_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts the copy of the box at these coordinates, innermost first, to `offset`.
FOVEAL_DEVICE void copy_box(u32 offset, const TensorMap& map, int x, int y, int z, int w,
                            Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(offset)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(landed.offset))
      : "memory");
}

/// The same, to both blocks of a pair.
FOVEAL_DEVICE void multicast_box(u32 offset, const TensorMap& map, int x, int y, int z, int w,
                                 Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(offset)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(landed.offset)), "h"(short{3})
      : "memory");
}

/// For a whole warp, after a fence: starts the copy of a box from `offset`, if `wanted`.
FOVEAL_DEVICE void store_box(u32 offset, const TensorMap& map, Origin origin, bool wanted = true) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.u32 p, %5, 0, p;"
      "@p cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {0, %2, %3, %4}], [%1];"
      "cp.async.bulk.commit_group; }" ::"l"(&map),
      "r"(shared_address(offset)), "r"(origin.head), "r"(origin.row), "r"(origin.batch),
      "r"(wanted ? 1 : 0)
      : "memory");
}

/// Until TMA has read all that this warp has had it copy out of shared memory.
FOVEAL_DEVICE void wait_stored() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

/// Starts a box on its way to L2.
FOVEAL_DEVICE void prefetch_box(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

/// kCopies circular buffers of kStages tiles: one if streamed, one per warpgroup if resident.
template <int kRows, int kColumns, int kStages, int kCopies = 1, int kPanelStep = kPanelColumns>
class TilePipeline : public PipelineBarriers<kStages> {
 public:
  using Stage = Tile<kRows, kColumns, kPanelStep>;

  /// Takes no shared memory for tiles unless `used`.
  FOVEAL_DEVICE constexpr explicit TilePipeline(Arena& arena, bool used = true)
      : PipelineBarriers<kStages>{arena.take(kCopies * kBarrierBytes)},
        tiles_(arena.take_tiles(used ? kCopies * kStages * Stage::kBytes : 0)) {}

  [[nodiscard]] FOVEAL_DEVICE TilePipeline copy(int index) const {
    TilePipeline pipe = *this;
    pipe.offset += index * kBarrierBytes;
    pipe.tiles_ += index * kStages * Stage::kBytes;
    return pipe;
  }

  FOVEAL_DEVICE void init(int reader_warps, int writer_arrivals = 1) const {
    for (int index = 0; index < kCopies; ++index) {
      copy(index).PipelineBarriers<kStages>::init(writer_arrivals, reader_warps);
      copy(index).landed().init(1);
      if constexpr (kPaired) copy(index).both_ready().init(2);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE Stage tile(u32 use) const {
    return {tiles_ + use % kStages * Stage::kBytes};
  }

  FOVEAL_DEVICE Stage acquire(u32 use) const {
    this->wait_full(use);
    return tile(use);
  }

  /// Called by the pipeline's loader warp after wait_empty(use). Rows from `real_rows` on are
  /// zeroed before the readers get the tile, because padding may hold NaN. Both blocks of a
  /// pair want a streamed tile, so each loads half of its panels for both.
  template <bool kMulticast = kPaired>
  FOVEAL_DEVICE void fill(u32 use, const TensorMap& map, Origin origin, int real_rows) const {
    const bool has_padding = real_rows < kRows;
    const Barrier barrier = has_padding ? landed() : this->full(use);
    __syncwarp();
    if constexpr (kMulticast) {
      multicast(use, map, origin, barrier);
    } else if (elected()) {
      barrier.arrive_expecting(Stage::kBytes);
      FOVEAL_UNROLL
      for (int panel = 0; panel < Stage::kPanels; ++panel) {
        copy_box(tile(use).panel(panel).offset, map, origin.column + panel * kPanelStep,
                 origin.head, origin.row, origin.batch, barrier);
      }
    }
    if (has_padding) zero_rows(use, greater(real_rows, 0));
  }

  /// Starts a tile on its way to L2.
  FOVEAL_DEVICE static void prefetch(const TensorMap& map, Origin origin) {
    if (!elected()) return;
    FOVEAL_UNROLL
    for (int panel = 0; panel < Stage::kPanels; ++panel) {
      prefetch_box(map, panel * kPanelStep, origin.head, origin.row, origin.batch);
    }
  }

 private:
  static constexpr int kBarrierBytes = PipelineBarriers<kStages>::kBytes + 16;

  /// The loader's own barrier, for tiles that it must see before the readers do.
  [[nodiscard]] FOVEAL_DEVICE Barrier landed() const {
    return {this->offset + PipelineBarriers<kStages>::kBytes};
  }

  /// Where the loaders of a pair meet, each with an empty stage that expects the tile.
  [[nodiscard]] FOVEAL_DEVICE Barrier both_ready() const { return {landed().offset + 8}; }

  FOVEAL_DEVICE void multicast(u32 use, const TensorMap& map, Origin origin,
                               Barrier barrier) const {
    if (elected()) {
      barrier.arrive_expecting(Stage::kBytes);
      both_ready().arrive_expecting(0);
      both_ready().arrive_at_partner();
    }
    both_ready().wait(use);
    __syncwarp();
    if (!elected()) return;
    FOVEAL_UNROLL
    for (int even = 0; even < Stage::kPanels; even += 2) {
      const int panel = even + pair_rank();
      if (panel >= Stage::kPanels) break;
      multicast_box(tile(use).panel(panel).offset, map, panel * kPanelStep, origin.head, origin.row,
                    origin.batch, barrier);
    }
  }

  FOVEAL_DEVICE void zero_rows(u32 use, int first_row) const {
    landed().wait(0);
#pragma unroll 1
    for (int chunk = first_row * 8 + lane_index(); chunk < kRows * 8; chunk += 32) {
      FOVEAL_UNROLL
      for (int panel = 0; panel < Stage::kPanels; ++panel) {
        shared_at<uint4>(tile(use).panel(panel).offset + chunk * 16) = {0, 0, 0, 0};
      }
    }
    fence_async_proxy();
    this->full(use).arrive();
    // Complete the odd phase too, so that every copy ends an even one and no counter is needed.
    landed().arrive();
    landed().wait(1);
  }

  u32 tiles_;
};

/// A warpgroup's view of its resident tile, which it may move to registers at once.
template <class Pipeline, int kColumns, bool kInRegisters>
class Resident {
 public:
  FOVEAL_DEVICE explicit Resident(Pipeline pipe) : pipe_(pipe) {}

  FOVEAL_DEVICE void open(u32 item) {
    const auto tile = pipe_.acquire(item);
    if constexpr (kInRegisters) {
      FOVEAL_UNROLL
      for (int step = 0; step < kColumns / 16; ++step) tile.read(step, &registers_.x[4 * step]);
      registers_.pin();
    }
  }

  /// Starts acc = resident * streamed^T.
  template <int kRows>
  FOVEAL_DEVICE void multiply(Accumulator<kRows>& acc, u32 item,
                              Tile<kRows, kColumns> streamed) const {
    if constexpr (kInRegisters) {
      multiply_transposed(acc, registers_, streamed);
    } else {
      multiply_transposed(acc, pipe_.tile(item), streamed);
    }
  }

  /// Call after the item's first GEMM is issued. Any sooner, the release could overtake the reads
  /// into registers, and TMA would overwrite the tile under them.
  FOVEAL_DEVICE void started(u32 item) const {
    if constexpr (kInRegisters) pipe_.release(item);
  }

  /// Call after a GEMM on the tile has finished; `last` if it was the item's last.
  FOVEAL_DEVICE void used(u32 item, bool last) const {
    if constexpr (!kInRegisters) {
      if (last) pipe_.release(item);
    }
  }

  /// As Tile::read().
  FOVEAL_DEVICE void read(u32 item, int step, u32 (&x)[4], u32 thread = threadIdx.x % 128) const {
    if constexpr (kInRegisters) {
      FOVEAL_UNROLL
      for (int j = 0; j < kColumns / 4; ++j) {
        if (j < 4 || j / 4 == step) x[j % 4] = registers_.x[j];  // `step` need not be a constant.
      }
    } else {
      pipe_.tile(item).read(step, x, thread);
    }
  }

 private:
  Pipeline pipe_;
  Operand<kColumns> registers_;
};

}  // namespace foveal::gpu::hopper
