// The few things that Foveal asks of the CUDA driver. Failures throw std::runtime_error.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace foveal::gpu {

using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;

struct Grid {
  std::int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
};

/// A four-axis array, innermost axis first, copied in boxes.
struct BoxedArray {
  void* data = nullptr;
  std::array<std::uint64_t, 4> shape{};
  std::array<std::uint64_t, 3> outer_strides{};  ///< In bytes.
  std::array<std::uint32_t, 4> box{};
  bool swizzled = true;  ///< Then its elements have 16 bits, and else 64.
};

/// One stream of one device, whose primary context is current for as long as this object lives.
class Stream {
 public:
  Stream(int device, void* stream);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] int multiprocessors() const;
  /// Throws std::invalid_argument, naming the card, unless its compute capability is 9.0.
  void require_hopper() const;

  /// `params` points to the kernel's only parameter. The kernel may start before the one ahead of
  /// it has ended, and must call wait_for_earlier_kernels().
  void launch(Function function, Grid grid, const void* params) const;
  void zero(void* data, std::size_t bytes) const;
  /// A kernel that starts early waits on the idle multiprocessors, and keeps other streams off
  /// them.
  void forbid_early_starts() { starts_early_ = false; }

 private:
  int device_;
  void* stream_;
  bool pushed_ = false;
  bool starts_early_ = true;
};

// These need a live Stream.
Module load_module(const std::string& binary);
Function find_function(Module module, const char* name, int shared_bytes);
void encode_tensor_map(void* map, const BoxedArray& array);

}  // namespace foveal::gpu
