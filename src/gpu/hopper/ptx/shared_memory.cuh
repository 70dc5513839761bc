// Shared memory: how it is divided, and barriers in it.
#pragma once

#include "gpu/device/device.cuh"
#include "gpu/hopper/params.h"

namespace foveal::gpu::hopper {

extern __shared__ __align__(1024) unsigned char shared_bytes[];

/// Places are offsets from the start of shared memory, and so compile-time constants.
FOVEAL_DEVICE u32 shared_address(u32 offset) {
  return static_cast<u32>(__cvta_generic_to_shared(shared_bytes)) + offset;
}

template <class T>
FOVEAL_DEVICE T& shared_at(u32 offset) {
  return *reinterpret_cast<T*>(shared_bytes + offset);
}

/// The same place in the other block of a cluster of two.
FOVEAL_DEVICE u32 partner_address(u32 offset) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(offset)), "r"(~blockIdx.x & 1));
  return address;
}

/// Hands out tiles from the bottom, where they stay aligned for the swizzle, and the rest from the
/// top.
class Arena {
 public:
  FOVEAL_DEVICE constexpr explicit Arena(int bytes = kSharedBytes) : size_(bytes), top_(bytes) {}

  FOVEAL_DEVICE constexpr u32 take_tiles(int bytes) { return (bottom_ += bytes) - bytes; }
  FOVEAL_DEVICE constexpr u32 take(int bytes) { return top_ -= ceil_div(bytes, 16) * 16; }
  [[nodiscard]] FOVEAL_DEVICE constexpr bool fits() const { return bottom_ <= top_; }
  [[nodiscard]] FOVEAL_DEVICE constexpr int taken() const { return bottom_ + size_ - top_; }

 private:
  int size_;
  int bottom_ = 0;
  int top_;
};

/// True in one lane of a converged warp.
FOVEAL_DEVICE bool elected() {
  u32 result;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(result));
  return result != 0;
}

/// Orders this thread's ordinary shared-memory accesses before later ones by wgmma and TMA.
FOVEAL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  u32 offset;

  FOVEAL_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(offset)),
                 "r"(arrivals)
                 : "memory");
  }

  /// One arrival for the whole warp.
  FOVEAL_DEVICE void arrive() const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; "
        "}" ::"r"(shared_address(offset))
        : "memory");
  }

  /// The same, without a branch.
  FOVEAL_DEVICE void arrive_if(bool wanted) const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.u32 p, %1, 0, p;"
        "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(offset)),
        "r"(wanted ? 1 : 0)
        : "memory");
  }

  /// One arrival for this thread at the other block's barrier. It orders no memory accesses.
  FOVEAL_DEVICE void arrive_at_partner() const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(partner_address(offset))
                 : "memory");
  }

  /// One arrival for this thread; the phase then also waits for `bytes` from TMA.
  FOVEAL_DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(offset)),
        "r"(bytes)
        : "memory");
  }

  [[nodiscard]] FOVEAL_DEVICE bool complete(u32 phase) const {
    u32 result;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(result)
        : "r"(shared_address(offset)), "r"(phase & 1)
        : "memory");
    return result != 0;
  }

  /// Waits until phase number `phase` is complete. Phase -1 always is.
  FOVEAL_DEVICE void wait(u32 phase) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "@!p bra again; }" ::"r"(shared_address(offset)),
        "r"(phase & 1)
        : "memory");
  }
};

/// The full and empty mbarriers of a pipeline of kStages buffers. A *use* is one filling and
/// draining of a stage. Uses are numbered from 0, and each warp counts them for itself.
template <int kStages>
struct PipelineBarriers {
  static constexpr int kBytes = 16 * kStages;
  u32 offset;

  FOVEAL_DEVICE void init(int writer_arrivals, int reader_warps) const {
    for (int stage = 0; stage < kStages; ++stage) {
      full(stage).init(writer_arrivals);
      empty(stage).init(reader_warps);
    }
  }
  [[nodiscard]] FOVEAL_DEVICE Barrier full(u32 use) const { return {offset + use % kStages * 16}; }
  FOVEAL_DEVICE void wait_full(u32 use) const { full(use).wait(use / kStages); }
  [[nodiscard]] FOVEAL_DEVICE bool is_full(u32 use) const {
    return full(use).complete(use / kStages);
  }
  /// Never blocks, as the caller holds the stage. But its loop ends a basic block, which stops
  /// ptxas from hoisting a wait for GEMMs above the arithmetic that should overlap them.
  FOVEAL_DEVICE void hold_back_waits(u32 use) const { wait_full(use); }
  FOVEAL_DEVICE void release(u32 use) const { empty(use).arrive(); }
  /// Releases a use unread. Before its stage is full, the arrival could count for the use before.
  FOVEAL_DEVICE void skip(u32 use) const {
    wait_full(use);
    release(use);
  }
  FOVEAL_DEVICE void release_if(u32 use, bool wanted) const { empty(use).arrive_if(wanted); }
  FOVEAL_DEVICE void wait_empty(u32 use) const { empty(use).wait(use / kStages - 1); }

 private:
  [[nodiscard]] FOVEAL_DEVICE Barrier empty(u32 use) const { return {full(use).offset + 8}; }
};

}  // namespace foveal::gpu::hopper
