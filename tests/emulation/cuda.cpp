// CUDA's driver over the emulated machine, with GPUs that are not Hopper's. NVRTC's functions are
// hipRTC's under other names, which the linker adds.
#include <algorithm>
#include <array>
#include <cstring>

#include "program.h"

namespace {

struct Gpu {
  int major, minor, shared_bytes;
};

constexpr std::array kGpus{Gpu{8, 0, 163 << 10}, Gpu{8, 9, 99 << 10}, Gpu{7, 5, 64 << 10},
                           Gpu{8, 0, 163 << 10}};
constexpr std::array kCompiledFor{80, 89, 90, 100};
constexpr int kInvalid = 1;
thread_local const Gpu* current = nullptr;

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

template <class T>
int give(T* target, T value) {
  *target = value;
  return 0;
}

}  // namespace

extern "C" {

int cuGetErrorString(int, const char** text) { return give(text, "an emulated error"); }
int cuDriverGetVersion(int* version) { return give(version, 12090); }
int nvrtcGetNumSupportedArchs(int* count) { return give<int>(count, kCompiledFor.size()); }
int nvrtcGetSupportedArchs(int* numbers) {
  std::ranges::copy(kCompiledFor, numbers);
  return 0;
}
int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { return give<int>(count, kGpus.size()); }
int cuDeviceGet(int* device, int index) { return give(device, index); }
int cuDevicePrimaryCtxRetain(const Gpu** context, int device) {
  return give(context, &kGpus.at(device));
}
int cuCtxGetCurrent(const Gpu** context) { return give(context, current); }
int cuCtxPushCurrent_v2(const Gpu* context) { return give(&current, context); }
int cuCtxPopCurrent_v2(const Gpu**) { return give<const Gpu*>(&current, nullptr); }
int cuModuleLoadData(void** module, const void* image) {
  return give(module, emulation::load(image));
}
int cuTensorMapEncodeTiled() { return kInvalid; }

int cuDeviceGetName(char* name, int length, int) {
  std::strncpy(name, "Emulated GPU", length);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 75) return give(value, kGpus.at(device).major);
  if (attribute == 76) return give(value, kGpus.at(device).minor);
  return attribute == 16 ? give(value, 2) : kInvalid;  // SMs.
}

int cuModuleGetFunction(emulation::Kernel** function, void* module, const char* name) {
  *function = emulation::Kernel::find(module, name);
  return *function != nullptr ? 0 : kInvalid;
}

int cuFuncSetAttribute(emulation::Kernel* function, int attribute, int shared_bytes) {
  constexpr int kCarveoutPercent = 9;
  if (attribute == kCarveoutPercent) return 0;  // It is only a hint.
  if (shared_bytes > current->shared_bytes) return kInvalid;
  return give<unsigned>(&function->shared_bytes, shared_bytes);
}

/// These GPUs cannot start a kernel early, which is all that an attribute asks for.
int cuLaunchKernelEx(const LaunchConfig* config, emulation::Kernel* function, void** params,
                     void**) {
  if (config->attribute_count > 0 || config->shared_bytes > function->shared_bytes) return kInvalid;
  function->run(config->grid[0], config->block[0], params[0]);
  return 0;
}

}  // extern "C"
