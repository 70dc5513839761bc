#include "gpu/compiler.h"

#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <mutex>

#include "gpu/shared_library.h"
#include "gpu/sources.h"

namespace foveal::gpu {
namespace {

struct Folders {
  std::mutex mutex;
  std::vector<std::string> added;
};

Folders& folders() {
  static Folders instance;
  return instance;
}

/// A copy that the framework has loaded comes first, as it is known to suit the driver.
void* open_compiler() {
  constexpr std::array kNames{"libnvrtc.so.13", "libnvrtc.so.12"};
  for (const char* name : kNames) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return library;
  }
  std::vector<std::filesystem::path> places;
  {
    const std::lock_guard lock(folders().mutex);
    places.assign(folders().added.begin(), folders().added.end());
  }
  places.emplace_back();  // The system's search path.
  if (const char* home = std::getenv("CUDA_HOME")) places.emplace_back(home) /= "lib64";
  places.emplace_back("/usr/local/cuda/lib64");
  std::string tried;
  for (const auto& place : places) {
    for (const char* name : kNames) {
      if (void* library = dlopen((place / name).c_str(), RTLD_NOW)) return library;
    }
    tried += (tried.empty() ? "" : ", ") + (place.empty() ? "the library path" : place.string());
  }
  throw std::runtime_error("cannot find NVRTC (libnvrtc.so.13 or .12) in " + tried +
                           ". It comes with PyTorch's CUDA builds, and with "
                           "`pip install nvidia-cuda-nvrtc`");
}

struct Compiler {
  void* library = open_compiler();
  Symbol<int(int*, int*)> get_version{library, "nvrtcVersion"};
  Symbol<const char*(int)> error_string{library, "nvrtcGetErrorString"};
  Symbol<int(void**, const char*, const char*, int, const char* const*, const char* const*)> create{
      library, "nvrtcCreateProgram"};
  Symbol<int(void**)> destroy{library, "nvrtcDestroyProgram"};
  Symbol<int(void*, int, const char* const*)> compile{library, "nvrtcCompileProgram"};
  Symbol<int(void*, std::size_t*)> log_size{library, "nvrtcGetProgramLogSize"};
  Symbol<int(void*, char*)> log{library, "nvrtcGetProgramLog"};
  Symbol<int(void*, std::size_t*)> binary_size{library, "nvrtcGetCUBINSize"};
  Symbol<int(void*, char*)> binary{library, "nvrtcGetCUBIN"};
  std::string version;

  Compiler() {
    int major = 0;
    int minor = 0;
    check(get_version(&major, &minor));
    version = std::to_string(major) + "." + std::to_string(minor);
    // NVRTC opens this library by its bare name, which a wheel's folder does not answer to.
    Dl_info info{};
    if (dladdr(get_version.address(), &info) != 0) {
      const auto folder = std::filesystem::path(info.dli_fname).parent_path();
      dlopen((folder / ("libnvrtc-builtins.so." + version)).c_str(), RTLD_NOW);
    }
  }

  void check(int status, const std::string& detail = "") const {
    if (status != 0) {
      throw std::runtime_error("NVRTC " + version + " failed: " + error_string(status) + detail);
    }
  }

  [[nodiscard]] std::string read(void* program, const Symbol<int(void*, std::size_t*)>& get_size,
                                 const Symbol<int(void*, char*)>& get) const {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }
};

const Compiler& compiler() {
  static const Compiler instance;
  return instance;
}

}  // namespace

void add_compiler_folder(const std::string& folder) {
  const std::lock_guard lock(folders().mutex);
  folders().added.push_back(folder);
}

std::string compiler_version() { return compiler().version; }

Compiled compile(const Program& program) {
  const Compiler& nvrtc = compiler();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Source& source : sources()) {
    names.push_back(source.name);
    texts.push_back(source.text);
  }
  std::vector<const char*> options;
  options.reserve(program.options.size());
  for (const std::string& option : program.options) options.push_back(option.c_str());

  const std::string text = "#include \"" + program.file + "\"\n";
  void* handle = nullptr;
  nvrtc.check(nvrtc.create(&handle, text.c_str(), "variant.cu", static_cast<int>(names.size()),
                           texts.data(), names.data()));
  const auto destroy = [&](void* created) { nvrtc.destroy(&created); };
  const std::unique_ptr<void, decltype(destroy)> owner(handle, destroy);

  const int status = nvrtc.compile(handle, static_cast<int>(options.size()), options.data());
  std::string log = nvrtc.read(handle, nvrtc.log_size, nvrtc.log);
  std::erase(log, '\0');
  nvrtc.check(status, " in " + program.file + "\n" + log);
  return {nvrtc.read(handle, nvrtc.binary_size, nvrtc.binary), log};
}

}  // namespace foveal::gpu
