// The runtime on AMD's GPUs.
#include <array>
#include <cstring>

#include "gpu/runtime/hip_api.h"
#include "gpu/runtime/shared_library.h"

namespace foveal::gpu {
namespace {

class Hip final : public Runtime {
 public:
  [[nodiscard]] int gpu_count() const override {
    int count = 0;
    call(device_count_, &count);
    return count;
  }

  [[nodiscard]] Gpu gpu(int index) const override {
    std::array<char, 256> name{};
    call(device_name_, name.data(), static_cast<int>(name.size()) - 1, index);
    Gpu gpu{name.data(), architecture(index)};
    call(device_attribute_, &gpu.sms, hip::kMultiprocessorCount, index);
    // A printf needs PCIe atomics, which some virtual machines lack.
    int atomics = 0;
    gpu.can_print =
        device_attribute_(&atomics, hip::kHostNativeAtomicSupported, index) != 0 || atomics != 0;
    return gpu;
  }

  [[nodiscard]] int enter(int index) const override {
    int before = 0;
    call(get_device_, &before);
    if (before == index) return kUnchanged;
    call(set_device_, index);
    return before;
  }

  void leave(int before) const noexcept override {
    if (before != kUnchanged) set_device_(before);
  }

  [[nodiscard]] Module load_module(const std::string& binary) const override {
    Module module = nullptr;
    call(load_module_, &module, binary.data());
    return module;
  }

  [[nodiscard]] Function find_function(Module module, const char* name,
                                       const Grid&) const override {
    Function function = nullptr;
    call(get_function_, &function, module, name);
    return function;
  }

  /// Kernels for AMD declare their shared memory themselves.
  void launch(Function function, Grid grid, const void* params, void* stream, bool) const override {
    call(launch_, function, static_cast<unsigned>(grid.blocks), 1U, 1U,
         static_cast<unsigned>(grid.threads), 1U, 1U, 0U, stream, &params, nullptr);
  }

 private:
  static constexpr int kUnchanged = -1;

  template <class Signature, class... Arguments>
  void call(const Symbol<Signature>& symbol, Arguments... arguments) const {
    const int status = symbol(arguments...);
    if (status != 0)
      throw std::runtime_error(std::string(symbol.name()) + " failed: " + error_string_(status));
  }

  /// Only hipDeviceProp_t holds the architecture, as in "gfx90a:sramecc+:xnack-". Its layout
  /// differs between releases, so this searches all that follows the GPU's name.
  [[nodiscard]] std::string architecture(int index) const {
    constexpr std::size_t kNameBytes = 256;
    std::string bytes(hip::kPropertiesBytes, '\0');
    call(properties_, bytes.data(), index);
    const std::size_t begin = bytes.find("gfx", kNameBytes);
    if (begin == std::string::npos) return "an unknown architecture";
    return bytes.substr(begin, std::strcspn(&bytes[begin], ":"));
  }

  void* library_ = hip::library();
  Symbol<hip::hipGetErrorString> error_string_{library_, "hipGetErrorString"};
  Symbol<hip::hipGetDeviceCount> device_count_{library_, "hipGetDeviceCount"};
  Symbol<hip::hipDeviceGetName> device_name_{library_, "hipDeviceGetName"};
  Symbol<hip::hipDeviceGetAttribute> device_attribute_{library_, "hipDeviceGetAttribute"};
  Symbol<hip::hipGetDeviceProperties> properties_{library_, "hipGetDeviceProperties"};
  Symbol<hip::hipGetDevice> get_device_{library_, "hipGetDevice"};
  Symbol<hip::hipSetDevice> set_device_{library_, "hipSetDevice"};
  Symbol<hip::hipModuleLoadData> load_module_{library_, "hipModuleLoadData"};
  Symbol<hip::hipModuleGetFunction> get_function_{library_, "hipModuleGetFunction"};
  Symbol<hip::hipModuleLaunchKernel> launch_{library_, "hipModuleLaunchKernel"};
};

}  // namespace

void* hip::library() {
  static void* const handle =
      LibrarySearch{"HIP",
                    {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"},
                    rocm_folders(),
                    "It comes with ROCm, and with PyTorch's ROCm builds"}
          .open()
          .front();
  return handle;
}

int hip::release() {
  int number = 0;
  Symbol<hipRuntimeGetVersion>(library(), "hipRuntimeGetVersion")(&number);
  return number;
}

const Runtime& hip_runtime() {
  static const Hip instance;
  return instance;
}

}  // namespace foveal::gpu
