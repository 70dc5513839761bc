#include "gpu/driver.h"

#include <limits>
#include <mutex>
#include <vector>

#include "gpu/shared_library.h"

namespace foveal::gpu {
namespace {

// Values of the driver's enumerations.
constexpr int kMultiprocessorCount = 16;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kMapUint16 = 1;
constexpr int kMapUint64 = 4;
constexpr int kMapNoSwizzle = 0;
constexpr int kMapSwizzle128 = 3;
constexpr int kMapPromote128 = 2;
constexpr int kStartBeforePredecessorEnds = 6;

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
  Symbol<int(void*, unsigned, std::size_t, void*)> set_words{library, "cuMemsetD32Async"};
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

struct Card {
  std::once_flag opened;
  void* context = nullptr;
  std::array<char, 256> name{};
  int multiprocessors = 0;
  int major = 0;
  int minor = 0;
};

const Card& card(int index) {
  static std::vector<Card> cards = [] {
    int count = 0;
    call(driver().init, 0U);
    call(driver().device_count, &count);
    return std::vector<Card>(static_cast<std::size_t>(count));
  }();
  if (index < 0 || static_cast<std::size_t>(index) >= cards.size()) {
    throw std::invalid_argument("q is on cuda:" + std::to_string(index) + ", but there are " +
                                std::to_string(cards.size()) + " CUDA devices");
  }
  Card& entry = cards[static_cast<std::size_t>(index)];
  std::call_once(entry.opened, [&] {
    int device = 0;
    call(driver().device_get, &device, index);
    call(driver().device_name, entry.name.data(), static_cast<int>(entry.name.size()), device);
    call(driver().device_attribute, &entry.multiprocessors, kMultiprocessorCount, device);
    call(driver().device_attribute, &entry.major, kCapabilityMajor, device);
    call(driver().device_attribute, &entry.minor, kCapabilityMinor, device);
    call(driver().retain_context, &entry.context, device);
  });
  return entry;
}

}  // namespace

Stream::Stream(int device, void* stream) : device_(device), stream_(stream) {
  void* wanted = card(device).context;
  void* current = nullptr;
  call(driver().current_context, &current);
  if (current != wanted) {
    call(driver().push_context, wanted);
    pushed_ = true;
  }
}

Stream::~Stream() {
  void* context = nullptr;
  if (pushed_) driver().pop_context(&context);
}

int Stream::multiprocessors() const { return card(device_).multiprocessors; }

void Stream::require_hopper() const {
  const Card& info = card(device_);
  if (info.major == 9 && info.minor == 0) return;
  throw std::invalid_argument("q is on cuda:" + std::to_string(device_) + " (" + info.name.data() +
                              ", compute capability " + std::to_string(info.major) + "." +
                              std::to_string(info.minor) +
                              "), but the GPU back end needs a Hopper card (9.0)");
}

void Stream::launch(Function function, Grid grid, const void* params) const {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw std::runtime_error("a launch needs " + std::to_string(grid.blocks) + " blocks");
  }
  const LaunchAttribute early_start{kStartBeforePredecessorEnds, {starts_early_ ? 1 : 0}};
  const LaunchConfig config{{static_cast<unsigned>(grid.blocks), 1, 1},
                            {static_cast<unsigned>(grid.threads), 1, 1},
                            static_cast<unsigned>(grid.shared_bytes),
                            stream_,
                            &early_start,
                            1};
  call(driver().launch, &config, function, &params, nullptr);
}

void Stream::zero(void* data, std::size_t bytes) const {
  if (bytes > 0) call(driver().set_words, data, 0U, bytes / 4, stream_);
}

Module load_module(const std::string& binary) {
  Module module = nullptr;
  call(driver().load_module, &module, binary.data());
  return module;
}

Function find_function(Module module, const char* name, int shared_bytes) {
  Function function = nullptr;
  call(driver().get_function, &function, module, name);
  if (shared_bytes > 0)
    call(driver().set_attribute, function, kMaxDynamicSharedBytes, shared_bytes);
  return function;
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
