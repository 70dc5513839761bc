// A call's GPU, and the stream on which its kernels run.
#pragma once

#include "foveal/tensor.h"
#include "gpu/runtime/runtime.h"

namespace foveal::gpu {

/// Such as "q is on cuda:1", to start a message with.
std::string place_of(Device device);

/// Throws std::invalid_argument if there is no such device.
const Gpu& gpu_of(Device device);

/// One stream of one device, which is the current one for as long as this object lives.
class Stream {
 public:
  /// With `dependent_launch`, a kernel may start before the one ahead of it has ended, where the
  /// GPU has programmatic dependent launch. Every kernel waits for that one before it ends.
  Stream(Device device, void* stream, bool dependent_launch);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }

  /// `params` points to the kernel's only parameter.
  void launch(Function function, Grid grid, const void* params) const;

 private:
  const Gpu& gpu_;
  const Runtime& runtime_;
  void* stream_;
  int before_;
  bool dependent_launch_;
};

}  // namespace foveal::gpu
