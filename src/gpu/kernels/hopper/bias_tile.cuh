// The bias of one tile of scores, on its way through shared memory.
//
// The copy engine would need aligned rows and an aligned first key, which neither odd lengths nor
// packed documents give. So each math warp copies the aligned 16-byte pieces that cover its own
// scores, and reads every row from where it really starts. No other warp touches that buffer.
// With a bias, tiles fold no heads.
#pragma once

#include "gpu/kernels/hopper/scheduler.cuh"
#include "gpu/kernels/hopper/tile.cuh"

namespace foveal::gpu::hopper {

constexpr bool kHasBias = kOptions.bias_bytes > 0;

class BiasTile {
  static constexpr bool kByQueries = kTiling.queries_resident();
  static constexpr int kSize = kOptions.bias_bytes;
  static constexpr int kQueries = kByQueries ? 16 : kTileRows;
  static constexpr int kKeys = kByQueries ? kTileRows : 16;
  static constexpr int kPitch = kKeys * kSize + 16;

 public:
  /// Where the warp's first query and key lie in the bias.
  struct Corner {
    u32 batch;
    u32 head;
    u32 query;
    u32 key;

    /// Of the tile that starts at streamed row `first`.
    FOVEAL_DEVICE Corner(const Work& work, int first, int of_head)
        : batch(work.batch), head(of_head), query(first), key(first) {
      (kByQueries ? query : key) = work.row + (threadIdx.x / 32 - 4) * 16;
    }
  };

  /// The thread's values of a fetched tile.
  struct Values {
    u32 starts[2];

    /// Before at().
    FOVEAL_DEVICE static void wait() {
      if constexpr (!kHasBias) return;
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
    }

    [[nodiscard]] FOVEAL_DEVICE float at(int half, int i) const {
      const u32 place = kByQueries ? starts[0] + half * 8 * kPitch + column_step(i) * kSize
                                   : starts[i % 2] + i / 2 * 8 * kPitch + half * 8 * kSize;
      if constexpr (kSize == 4) return shared_at<float>(place);
      return unpack(shared_at<Element>(place)).x;
    }
  };

  FOVEAL_DEVICE constexpr explicit BiasTile(Arena& arena)
      : buffers_(arena.take(kHasBias ? kMathWarps * kQueries * kPitch : 0)) {}

  /// Starts to overwrite the tile before it. What lies outside the bias stays undefined: masks
  /// hide it.
  FOVEAL_DEVICE void fetch(const Params& params, Corner corner) const {
    if constexpr (!kHasBias) return;
    __syncwarp();
    // Four lanes serve every eighth query. Those rows start at the same place in their pieces.
    const u32 query = threadIdx.x % 32 / 4;
    const u64 first = address(params, corner, query);
    const u32 target = buffer() + query * kPitch;
    const int queries = params.shape.q_rows - static_cast<int>(corner.query + query);
    const int keys = lesser(params.shape.k_rows - static_cast<int>(corner.key), kKeys);
    if (params.bias.key_stride != 1) return gather(params, first, target, queries, keys);

    const int lane_offset = static_cast<int>(threadIdx.x % 4 * 16);
    const int bytes = static_cast<int>(first % 16) + keys * kSize - lane_offset;
    u64 source = first / 16 * 16 + lane_offset;
    FOVEAL_UNROLL
    for (int row = 0; row < kQueries; row += 8, source += 8 * kSize * params.bias.query_stride) {
      FOVEAL_UNROLL
      for (int offset = 0; offset < kPitch; offset += 64) {
        copy_if(row < queries && offset < bytes, target + row * kPitch + lane_offset + offset,
                source + offset, lesser(bytes - offset, 16));
      }
    }
  }

  [[nodiscard]] FOVEAL_DEVICE Values values(const Params& params, Corner corner) const {
    if constexpr (!kHasBias) return {};
    const auto start = [&](u32 query, u32 key) {
      const u32 shift = static_cast<u32>(address(params, corner, query)) % 16;
      return buffer() + query * kPitch + shift + key * kSize;
    };
    const u32 row = threadIdx.x % 32 / 4;
    const u32 column = thread_column();
    if constexpr (kByQueries) return {{start(row, column), 0}};
    return {{start(column, row), start(column + 1, row)}};
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE u32 buffer() const {
    return buffers_ + (threadIdx.x / 32 - 4) * kQueries * kPitch;
  }

  FOVEAL_DEVICE static u64 address(const Params& params, Corner corner, u32 query) {
    return reinterpret_cast<u64>(params.bias.data) +
           kSize * params.bias.offset(corner.batch, corner.head, corner.query + query, corner.key);
  }

  FOVEAL_DEVICE static void copy_if(bool wanted, u32 target, u64 source, int bytes) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; "
        "}" ::"r"(shared_address(target)),
        "l"(source), "r"(bytes), "r"(wanted ? 1 : 0)
        : "memory");
  }

  /// Element by element, for keys that are not side by side.
  FOVEAL_DEVICE static void gather(const Params& params, u64 first, u32 target, int queries,
                                   int keys) {
    const auto* source = reinterpret_cast<const unsigned char*>(first);
    target += first % 16;
#pragma unroll 1
    for (int row = 0; row < lesser(queries, kQueries); row += 8) {
#pragma unroll 2
      for (int key = lane_index() % 4; key < keys; key += 4) {
        const void* value = source + kSize * params.bias.offset(0, 0, row, key);
        const u32 place = target + row * kPitch + key * kSize;
        if constexpr (kSize == 4) {
          shared_at<float>(place) = __ldg(static_cast<const float*>(value));
        } else {
          shared_at<Element>(place) = __ldg(static_cast<const Element*>(value));
        }
      }
    }
  }

  u32 buffers_;
};

}  // namespace foveal::gpu::hopper
