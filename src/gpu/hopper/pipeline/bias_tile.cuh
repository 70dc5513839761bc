// The bias of one tile of scores, on its way through shared memory.
//
// TMA would need aligned rows and an aligned first key, which odd lengths and packed documents rule
// out. So each math warp copies the aligned 16-byte pieces that cover its own scores with cp.async,
// into a buffer of its own, and reads each row from where it really starts. With a bias, tiles fold
// no heads. In a ring step, keys that are not adjacent globally are gathered one by one.
#pragma once

#include "gpu/hopper/pipeline/global_rows.cuh"
#include "gpu/hopper/pipeline/tile.cuh"
#include "gpu/hopper/pipeline/work_queue.cuh"

namespace foveal::gpu::hopper {

constexpr bool kHasBias = kOptions.bias_bytes() > 0;

class BiasTile {
  static constexpr bool kByQueries = kTiling.queries_resident();
  static constexpr int kSize = kOptions.bias_bytes();
  static constexpr int kQueries = kByQueries ? 16 : kTileRows;
  static constexpr int kKeys = kByQueries ? kTileRows : 16;
  static constexpr int kPitch = kKeys * kSize + 16;

 public:
  static constexpr int kBytes = kHasBias ? kMathWarps * kQueries * kPitch : 0;

  FOVEAL_DEVICE BiasTile(const Params& params, u32 buffers)
      : params_(params), buffer_(buffers + (warp_index() - 4) * kQueries * kPitch) {}

  FOVEAL_DEVICE void open(const Work& work) {
    const u32 resident = work.row + warp_first_row();
    const u32 query = (kByQueries ? resident : 0) + lane_query();
    const u32 head = kByQueries ? work.head : 0;
    origin_ = reinterpret_cast<u64>(params_.bias.data) +
              kSize * (params_.bias.offset(static_cast<u32>(work.batch), head, query, 0U) +
                       (kByQueries || kOptions.ring ? 0 : resident * params_.bias.key_stride));
    room_ = kByQueries ? params_.shape.q_rows - static_cast<int>(query)
                       : params_.shape.k_rows - static_cast<int>(resident);
  }

  /// Starts loading the tile that begins at streamed row `first`, over the previous one. `head` is
  /// used only where keys are resident. Values outside the bias stay undefined.
  FOVEAL_DEVICE void fetch(u32 first, u32 head) {
    const BiasView& bias = params_.bias;
    u64 start = origin_;
    if constexpr (!kByQueries) start += kSize * bias.offset(0, head, first, 0);
    if constexpr (kByQueries && !kOptions.ring) start += kSize * (first * bias.key_stride);
    const int queries =
        kByQueries ? room_ : params_.shape.q_rows - static_cast<int>(first + lane_query());
    const int keys =
        lesser(kByQueries ? params_.shape.k_rows - static_cast<int>(first) : room_, kKeys);
    const int first_key = kByQueries ? static_cast<int>(first) : params_.shape.k_rows - room_;
    bool scattered = false;
    if constexpr (kOptions.ring) {
      const int key = global_key(params_, first_key);
      scattered = key == kNoRow || global_key(params_, first_key + keys - 1) - key != keys - 1;
      if (!scattered) start += kSize * (key * bias.key_stride);
    }
    const u32 target = buffer_ + lane_query() * kPitch;
    const i64 eight_rows = 8 * kSize * bias.query_stride;
    shift_ = start % 16;

    const u64 reach = start + (kQueries / 8 - 1) * eight_rows + kPitch;
    if (__any_sync(kAllLanes, scattered || reach > params_.bias_piece_limit)) {
      return gather(start, target + shift_, queries, keys, scattered ? first_key : -1);
    }
    __syncwarp();
    const int lane_offset = static_cast<int>(threadIdx.x % 4 * 16);
    const int bytes = static_cast<int>(shift_) + keys * kSize - lane_offset;
    u64 source = start - shift_ + lane_offset;
    FOVEAL_UNROLL
    for (int row = 0; row < kQueries; row += 8, source += eight_rows) {
      FOVEAL_UNROLL
      for (int offset = 0; offset < kPitch; offset += 64) {
        copy_if(row < queries && offset < bytes,
                shared_address(target + lane_offset) + row * kPitch + offset, source + offset);
      }
    }
  }

  /// Must precede at() and each().
  FOVEAL_DEVICE static void wait() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
  }

  [[nodiscard]] FOVEAL_DEVICE float at(int half, int i) const {
    const u32 query = kByQueries ? lane_query() : thread_column() + i % 2;
    const u32 key = kByQueries ? thread_column() : lane_query();
    const u32 shift =
        (shift_ + (query - lane_query()) * kSize * static_cast<u32>(params_.bias.query_stride)) %
        16;
    const unsigned char* value =
        &shared_at<unsigned char>(buffer_ + query * kPitch + shift + key * kSize) +
        (kByQueries ? half * 8 * kPitch + column_step(i) * kSize
                    : i / 2 * 8 * kPitch + half * 8 * kSize);
    if constexpr (kSize == 4) return *reinterpret_cast<const float*>(value);
    return unpack(*reinterpret_cast<const Element*>(value)).x;
  }

  /// Calls visit(score, bias, half, i) for all that the thread holds.
  FOVEAL_DEVICE void each(Accumulator<kTileRows>& scores, auto visit) const {
    if (kSize != 2 || __any_sync(kAllLanes, shift_ != 0)) {
      scores.each([&](float& x, int half, int i) { visit(x, at(half, i), half, i); });
      return;
    }
    const u32 lane = threadIdx.x % 32;
    const u32 row = kByQueries ? lane % 16 : lane / 16 * 8 + lane % 8;
    const u32 first =
        shared_address(buffer_ + row * kPitch + (kByQueries ? lane / 16 : lane / 8 % 2) * 16);
    FOVEAL_UNROLL
    for (int group = 0; group < kTileRows / 16; ++group) {
      u32 pairs[4];
      load_matrices<!kByQueries>(first + group * (kByQueries ? 32 : 16 * kPitch), pairs);
      FOVEAL_UNROLL
      for (int j = 0; j < 8; ++j) {
        const float2 pair = unpack(pairs[j / 2]);
        const int i = 4 * group + j / 4 * 2 + j % 2;
        visit(scores.at(j / 2 % 2, i), j % 2 == 0 ? pair.x : pair.y, j / 2 % 2, i);
      }
    }
  }

 private:
  /// Four lanes fetch every eighth query. Those rows start at the same place in their pieces.
  FOVEAL_DEVICE static u32 lane_query() { return threadIdx.x % 32 / 4; }

  FOVEAL_DEVICE static void copy_if(bool wanted, u32 target, u64 source) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::
            "r"(target),
        "l"(source), "r"(wanted ? 1 : 0)
        : "memory");
  }

  /// The slow path, one element at a time. If `scattered_from` >= 0, it is the tile's first local
  /// key in a ring step, and `start` is the address of global key 0.
  FOVEAL_DEVICE void gather(u64 start, u32 target, int queries, int keys,
                            int scattered_from) const {
    const auto* values = reinterpret_cast<const char*>(start);  // NOLINT(performance-no-int-to-ptr)
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < lesser(queries, kQueries); row += 8) {
#pragma unroll 1
      for (int key = lane_index() % 4; key < keys; key += 4) {
        const int column = scattered_from < 0 ? key : global_key(params_, scattered_from + key);
        if (kOptions.ring && column == kNoRow) continue;
        const void* source = values + kSize * params_.bias.offset(0, 0, row, column);
        const u32 place = target + row * kPitch + key * kSize;
        if constexpr (kSize == 4) {
          shared_at<float>(place) = __ldg(static_cast<const float*>(source));
        } else {
          shared_at<Element>(place) = __ldg(static_cast<const Element*>(source));
        }
      }
    }
    __syncwarp();
  }

  const Params& params_;
  u32 buffer_;
  u64 origin_ = 0;  // The address of the lane's first value, less the streamed side's part.
  int room_ = 0;    // Resident rows from there to the end of the bias.
  u32 shift_ = 0;   // Of the lane's fetched rows, within their first piece.
};

}  // namespace foveal::gpu::hopper
