// The scheduler warp draws work items from the global queue into a small one in shared memory.
#pragma once

#include "gpu/hopper/pipeline/gathered_work.cuh"
#include "gpu/hopper/pipeline/stored_work.cuh"

namespace foveal::gpu::hopper {

FOVEAL_DEVICE bool is_dense(const Params& params) {
  return kOptions.may_be_dense() && !kLoadsDs && params.dense.given();
}

class WorkQueue {
 public:
  /// The next item is drawn when this many tiles of the current one are left to load: early enough
  /// to hide the latency, and late enough that idle blocks get it first.
  static constexpr int kLookahead = 4;

  FOVEAL_DEVICE constexpr explicit WorkQueue(Arena& arena)
      : slots_(arena.take(kSlots * kSlotBytes)),
        barriers_{arena.take(PipelineBarriers<kSlots>::kBytes)},
        wanted_{arena.take(8)},
        mail_(arena.take(kPaired ? kSlots * 16 : 0)) {}

  FOVEAL_DEVICE void init(int readers = kThreads / 32 - 1) const {
    barriers_.init(1, readers);
    wanted_.init(1);
    for (int slot = 0; slot < kSlots && kPaired; ++slot) mailbox(slot).init(1);
  }

  /// Every warp but the scheduler's awaits and releases every item. Returns its tile count.
  FOVEAL_DEVICE int await(u32 item) const {
    barriers_.wait_full(item);
    return uniform((*this)[item].tiles);
  }
  FOVEAL_DEVICE void release(u32 item) const { barriers_.release(item); }

  /// For a warp that holds the next item.
  FOVEAL_DEVICE void await_release(u32 item) const { barriers_.wait_empty(item + kSlots); }

  FOVEAL_DEVICE Work& operator[](u32 item) const {
    return shared_at<Work>(slots_ + item % kSlots * kSlotBytes);
  }

  /// One loader calls this before each tile; `left` includes that tile.
  FOVEAL_DEVICE void report_progress(int left, int total) const {
    if (left == lesser(total, kLookahead)) wanted_.arrive();
  }

  /// The scheduler warp fills an item's slot between these two.
  [[nodiscard]] FOVEAL_DEVICE Work& reserve(u32 item) const {
    barriers_.wait_empty(item);
    return (*this)[item];
  }
  FOVEAL_DEVICE void post(u32 item) const { barriers_.full(item).arrive(); }

  /// The next number from a device-wide counter. The first of a block, or pair, is its index.
  FOVEAL_DEVICE static u32 draw(u32* counter) {
    u32 drawn = 0;
    if (lane_index() == 0) drawn = atomicAdd(counter, 1U);
    return gridDim.x / kBlocks + uniform(static_cast<int>(drawn));
  }

  /// The scheduler warp's main loop. In a pair, the first block draws for both.
  FOVEAL_DEVICE void schedule(const Params& params) const {
    u32* counter = reinterpret_cast<u32*>(params.work.queue);  // Queue::drawn, if there is one.
    if (in_round(params)) counter = params.drawn_in_round;
    u32 number = first_number(params) + blockIdx.x / kBlocks;
    const bool draws = pair_rank() == 0;
    u32 part = 0;  // Of the gather, in a pass that scatters.
    for (u32 item = 0;; ++item) {
      Work& work = reserve(item);
      if (!draws) number = receive(item);
      int tiles;
      while ((tiles = copy_item(params, number, part, work)) == 0) {
        number = draw(counter);
        part = 0;
      }
      if (kPaired && draws) send(item, number);
      if (kStartsEarly && params.late_heads > 0) await_statistics(params, item, tiles < 0);
      post(item);
      if (tiles < 0) return;
      if (!kGathers && !kLoadsDs && !is_dense(params)) warm_intervals(params, work);
      wanted_.wait(item);
      if (scatters(params)) {
        ++part;
      } else if (is_dense(params) && counter == nullptr) {
        number = 2 * (item + 1) * (gridDim.x / kBlocks) - 1 - number;  // To and fro.
      } else if (draws) {
        number = draw(counter);
      }
    }
  }

 private:
  static constexpr int kSlots = 4;
  static constexpr auto kSlotBytes = kGathers    ? sizeof(GatheredWork)
                                     : kStoresDs ? sizeof(StoringWork)
                                                 : sizeof(Work);
  static constexpr u32 kBlocks = kPaired ? 2 : 1;

  /// Before the first item of a late head. Also at the end, as later kernels wait only for this
  /// one.
  FOVEAL_DEVICE void await_statistics(const Params& params, u32 item, bool ended) const {
    const auto is_late = [&](u32 number) {
      return uniform((*this)[number].head) >= params.shape.heads - params.late_heads;
    };
    if (!ended && (!is_late(item) || (item > 0 && is_late(item - 1)))) return;
    wait_for_previous_kernel();
    __threadfence();  // L1 may hold a sector with statistics of both an early and a late head.
  }

  /// A barrier, followed by a number. It is free once the sender's slot is, as that block has then
  /// had tiles of the slot's last item from the receiver.
  [[nodiscard]] FOVEAL_DEVICE Barrier mailbox(u32 item) const {
    return {mail_ + item % kSlots * 16};
  }

  FOVEAL_DEVICE void send(u32 item, u32 number) const {
    const u32 box = partner_address(mailbox(item).offset);
    if (!elected()) return;
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0 + 8], %1, [%0];" ::"r"(
            box),
        "r"(number)
        : "memory");
  }

  [[nodiscard]] FOVEAL_DEVICE u32 receive(u32 item) const {
    if (elected()) mailbox(item).arrive_expecting(4);
    mailbox(item).wait(item / kSlots);
    return uniform(shared_at<int>(mailbox(item).offset + 8));
  }

  /// Returns 0 for an item without tiles, and -1 past the end of the list.
  FOVEAL_DEVICE static int copy_item(const Params& params, u32 number, u32 part, Work& work) {
    if (is_dense(params)) return compute_item(params, number, work);
    const Drawn drawn =
        in_round(params) ? find_in_round(params, number) : find_work(params, number);
    if (drawn.item == nullptr) {
      if (lane_index() == 0) work.tiles = 0;
      return -1;
    }
    if (lane_index() < static_cast<int>(sizeof(Item) / 4)) {
      reinterpret_cast<int*>(&work)[lane_index()] =
          __ldg(reinterpret_cast<const int*>(drawn.item) + lane_index());
    }
    if (lane_index() == 0) work.assign_heads(params, drawn);
    __syncwarp();
    if constexpr (kListsTiles) {
      if (lane_index() == 0) work.assign_list(params);
      __syncwarp();
    }
    if constexpr (kGathers) {
      if (lane_index() == 0) static_cast<GatheredWork&>(work).assign_gather(params, number, part);
      __syncwarp();
    }
    if (kStoresDs && in_round(params)) static_cast<StoringWork&>(work).assign_places(params);
    const int tiles = work.tiles;
    __syncwarp();
    return tiles;
  }

  FOVEAL_DEVICE static int compute_item(const Params& params, u32 number, Work& work) {
    const DenseWork& dense = params.dense;
    const Turn turn(dense.items, dense.tail_heads, params.work.heads, number, dense.streak);
    if (lane_index() == 0) {
      work.tiles = 0;
      if (turn.exists) {
        work.assign_heads(params, {nullptr, turn.heads, turn.in_tail && dense.streak == 1});
        static_cast<Item&>(work) = dense.item(params.work, turn.index, turn.in_tail);
      }
    }
    return turn.exists ? 1 : -1;
  }

  /// Prefetches the resident rows' intervals and RowCarry into L1, for the math warps.
  FOVEAL_DEVICE static void warm_intervals(const Params& params, const Work& work) {
    for (int row = 2 * lane_index(); row < work.rows; row += 64) {
      const void* interval;
      if constexpr (kTiling.queries_resident()) {
        interval = params.visible_keys + (work.batch * params.shape.q_rows + work.row + row);
      } else {
        interval = params.visible_queries + (work.batch * params.shape.k_rows + work.row + row);
      }
      asm volatile("prefetch.global.L1 [%0];" ::"l"(interval));
      if constexpr (kOptions.mask) warm_spans(params, work, row);
      if constexpr (kOptions.ring && kTiling.queries_resident()) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(
            params.ring_step.carries + (work.batch * params.shape.q_rows + work.row + row)));
      }
    }
  }

  FOVEAL_DEVICE static void warm_spans(const Params& params, const Work& work, int row) {
    constexpr bool kByQueries = kTiling.queries_resident();
    const Spans& spans = kByQueries ? params.user_mask.queries : params.user_mask.keys;
    const u32 first = work.batch * (kByQueries ? params.shape.q_rows : params.shape.k_rows);
    if (spans.count == 0) return;
    asm volatile(
        "prefetch.global.L1 [%0];" ::"l"(spans.rows + u64{first + work.row + row} * spans.count));
  }

  u32 slots_;
  PipelineBarriers<kSlots> barriers_;
  Barrier wanted_;
  u32 mail_;
};

template <class Visitor>
FOVEAL_DEVICE void each_item(const WorkQueue& queue, Visitor visit) {
  for (u32 item = 0; queue.await(item) != 0; ++item) {
    visit(item, queue[item]);
    queue.release(item);
  }
}

}  // namespace foveal::gpu::hopper
