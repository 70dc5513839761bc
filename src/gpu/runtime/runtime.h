// The few things that Foveal asks of CUDA's driver, or of HIP. Failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "gpu/runtime/target.h"

namespace foveal::gpu {

using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;

struct Grid {
  std::int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  /// For a kernel that streams memory through L1. Otherwise an SM keeps the split between L1 and
  /// shared memory of the attention kernel before it, which leaves room for few loads in flight.
  bool wants_l1 = false;
};

struct Gpu {
  std::string name;
  std::string architecture;  ///< Such as "sm_90" or "gfx942".
  int sms = 0;
  bool has_dependent_launch = false;
  bool can_print = true;           ///< Or else it refuses to start any kernel that holds a printf.
  std::optional<Target> target{};  ///< Of the architecture, if Foveal supports that.
};

class Runtime {
 public:
  virtual ~Runtime() = default;

  // These two take no memory on any GPU.
  [[nodiscard]] virtual int gpu_count() const = 0;
  [[nodiscard]] virtual Gpu gpu(int index) const = 0;

  /// Makes a GPU this thread's current one, which all below need. leave() takes the result.
  [[nodiscard]] virtual int enter(int index) const = 0;
  virtual void leave(int before) const noexcept = 0;

  /// `binary` must outlive the module.
  [[nodiscard]] virtual Module load_module(const std::string& binary) const = 0;
  [[nodiscard]] virtual Function find_function(Module module, const char* name,
                                               const Grid& grid) const = 0;
  virtual void launch(Function function, Grid grid, const void* params, void* stream,
                      bool dependent) const = 0;
};

// Each loads its library on first use.
const Runtime& cuda_runtime();
const Runtime& hip_runtime();

}  // namespace foveal::gpu
