// The runtime on NVIDIA's GPUs.
#include "gpu/runtime/cuda.h"

#include <mutex>
#include <vector>

#include "gpu/runtime/runtime.h"
#include "gpu/runtime/shared_library.h"

namespace foveal::gpu {
namespace {

// Values of the driver's enumerations.
constexpr int kMultiprocessorCount = 16;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kSharedCarveoutPercent = 9;
constexpr int kMapUint16 = 1;
constexpr int kMapUint64 = 4;
constexpr int kMapNoSwizzle = 0;
constexpr int kMapSwizzle128 = 3;
constexpr int kMapPromote128 = 2;
constexpr int kProgrammaticSerialization = 6;

// The driver's CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

void* open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw std::runtime_error(std::string("cannot load the NVIDIA driver: ") + dlerror());
  }
  return library;
}

struct Driver {
  void* library = open_driver();
  Symbol<int(int, const char**)> error_string{library, "cuGetErrorString"};
  Symbol<int(unsigned)> init{library, "cuInit"};
  Symbol<int(int*)> device_count{library, "cuDeviceGetCount"};
  Symbol<int(int*, int)> device_get{library, "cuDeviceGet"};
  Symbol<int(char*, int, int)> device_name{library, "cuDeviceGetName"};
  Symbol<int(int*, int, int)> device_attribute{library, "cuDeviceGetAttribute"};
  Symbol<int(void**, int)> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Symbol<int(void**)> current_context{library, "cuCtxGetCurrent"};
  Symbol<int(void*)> push_context{library, "cuCtxPushCurrent_v2"};
  Symbol<int(void**)> pop_context{library, "cuCtxPopCurrent_v2"};
  Symbol<int(Module*, const void*)> load_module{library, "cuModuleLoadData"};
  Symbol<int(Function*, Module, const char*)> get_function{library, "cuModuleGetFunction"};
  Symbol<int(Function, int, int)> set_attribute{library, "cuFuncSetAttribute"};
  Symbol<int(const LaunchConfig*, Function, const void**, void**)> launch{library,
                                                                          "cuLaunchKernelEx"};
  Symbol<int(void*, int, std::uint32_t, void*, const std::uint64_t*, const std::uint64_t*,
             const std::uint32_t*, const std::uint32_t*, int, int, int, int)>
      encode_map{library, "cuTensorMapEncodeTiled"};
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

template <class Signature, class... Arguments>
void call(const Symbol<Signature>& symbol, Arguments... arguments) {
  const int status = symbol(arguments...);
  if (status == 0) return;
  const char* text = nullptr;
  driver().error_string(status, &text);
  throw std::runtime_error(std::string(symbol.name()) + " failed: " +
                           (text != nullptr ? text : "error " + std::to_string(status)));
}

int count_devices() {
  int count = 0;
  call(driver().init, 0U);
  call(driver().device_count, &count);
  return count;
}

int device_at(int index) {
  int device = 0;
  call(driver().device_get, &device, index);
  return device;
}

class Cuda final : public Runtime {
 public:
  [[nodiscard]] int gpu_count() const override { return static_cast<int>(contexts_.size()); }

  [[nodiscard]] Gpu gpu(int index) const override {
    const int device = device_at(index);
    const auto attribute = [&](int which) {
      int value = 0;
      call(driver().device_attribute, &value, which, device);
      return value;
    };
    std::array<char, 256> name{};
    call(driver().device_name, name.data(), static_cast<int>(name.size()), device);
    const int number = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
    return {name.data(), "sm_" + std::to_string(number), attribute(kMultiprocessorCount),
            number >= 90};
  }

  /// Returns whether it pushed the GPU's primary context.
  [[nodiscard]] int enter(int index) const override {
    Context& wanted = contexts_[static_cast<std::size_t>(index)];
    std::call_once(wanted.retained,
                   [&] { call(driver().retain_context, &wanted.handle, device_at(index)); });
    void* current = nullptr;
    call(driver().current_context, &current);
    if (current == wanted.handle) return 0;
    call(driver().push_context, wanted.handle);
    return 1;
  }

  void leave(int pushed) const noexcept override {
    void* context = nullptr;
    if (pushed != 0) driver().pop_context(&context);
  }

  [[nodiscard]] Module load_module(const std::string& binary) const override {
    Module module = nullptr;
    call(driver().load_module, &module, binary.data());
    return module;
  }

  [[nodiscard]] Function find_function(Module module, const char* name,
                                       const Grid& grid) const override {
    Function function = nullptr;
    call(driver().get_function, &function, module, name);
    if (grid.shared_bytes > 0)
      call(driver().set_attribute, function, kMaxDynamicSharedBytes, grid.shared_bytes);
    if (grid.wants_l1) call(driver().set_attribute, function, kSharedCarveoutPercent, 0);
    return function;
  }

  void launch(Function function, Grid grid, const void* params, void* stream,
              bool dependent) const override {
    const LaunchAttribute attribute{kProgrammaticSerialization, {1}};
    const LaunchConfig config{{static_cast<unsigned>(grid.blocks), 1, 1},
                              {static_cast<unsigned>(grid.threads), 1, 1},
                              static_cast<unsigned>(grid.shared_bytes),
                              stream,
                              &attribute,
                              dependent ? 1U : 0U};
    call(driver().launch, &config, function, &params, nullptr);
  }

 private:
  struct Context {
    std::once_flag retained;
    void* handle = nullptr;
  };

  mutable std::vector<Context> contexts_{static_cast<std::size_t>(count_devices())};
};

}  // namespace

const Runtime& cuda_runtime() {
  static const Cuda instance;
  return instance;
}

std::optional<int> cuda_driver_version() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  int version = 0;
  if (library != nullptr) Symbol<int(int*)>(library, "cuDriverGetVersion")(&version);
  return version > 0 ? std::optional(version / 1000) : std::nullopt;
}

void encode_tensor_map(void* map, const BoxedArray& array) {
  constexpr std::array<std::uint32_t, 4> kEveryElement{1, 1, 1, 1};
  constexpr int kNoInterleave = 0;
  constexpr int kZerosOutside = 0;
  call(driver().encode_map, map, array.swizzled ? kMapUint16 : kMapUint64, 4U, array.data,
       array.shape.data(), array.outer_strides.data(), array.box.data(), kEveryElement.data(),
       kNoInterleave, array.swizzled ? kMapSwizzle128 : kMapNoSwizzle, kMapPromote128,
       kZerosOutside);
}

}  // namespace foveal::gpu
