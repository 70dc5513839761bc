#include "gpu/jit/compiler.h"

#include <memory>
#include <utility>

#include "gpu/jit/compiler_api.h"
#include "gpu/jit/nvrtc.h"
#include "gpu/jit/once.h"
#include "gpu/jit/sources.h"
#include "gpu/runtime/hip_api.h"
#include "gpu/runtime/shared_library.h"

namespace foveal::gpu {
namespace {

/// Prefers the hipRTC in the HIP runtime's own folder, since their versions match.
void* open_hiprtc() {
  Folders folders = rocm_folders();
  folders.insert(folders.begin(), folder_of(dlsym(hip::library(), "hipGetDevice")));
  return LibrarySearch{"hipRTC",
                       {"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"},
                       folders,
                       "It comes with ROCm, and with PyTorch's ROCm builds"}
      .open()
      .front();
}

struct Compiler {
  bool amd;
  Target target;  ///< What it compiles for, which can be an older one than it was asked for.
  void* library = amd ? open_hiprtc() : open_nvrtc(target);
  Symbol<rtc::Version> get_version{library, amd ? "hiprtcVersion" : "nvrtcVersion"};
  Symbol<rtc::GetErrorString> error_string{library,
                                           amd ? "hiprtcGetErrorString" : "nvrtcGetErrorString"};
  Symbol<rtc::CreateProgram> create{library, amd ? "hiprtcCreateProgram" : "nvrtcCreateProgram"};
  Symbol<rtc::DestroyProgram> destroy{library,
                                      amd ? "hiprtcDestroyProgram" : "nvrtcDestroyProgram"};
  Symbol<rtc::CompileProgram> compile{library,
                                      amd ? "hiprtcCompileProgram" : "nvrtcCompileProgram"};
  Symbol<rtc::GetProgramLogSize> log_size{
      library, amd ? "hiprtcGetProgramLogSize" : "nvrtcGetProgramLogSize"};
  Symbol<rtc::GetProgramLog> log{library, amd ? "hiprtcGetProgramLog" : "nvrtcGetProgramLog"};
  Symbol<rtc::GetCodeSize> binary_size{library, amd ? "hiprtcGetCodeSize" : "nvrtcGetCUBINSize"};
  Symbol<rtc::GetCode> binary{library, amd ? "hiprtcGetCode" : "nvrtcGetCUBIN"};
  std::string version = amd ? "hipRTC " : "NVRTC ";
  bool is_old = false;

  explicit Compiler(const Target& wanted) : amd(wanted.vendor == Vendor::amd), target(wanted) {
    int major = 0;
    int minor = 0;
    check(get_version(&major, &minor));
    const std::string number = std::to_string(major) + "." + std::to_string(minor);
    version += number;
    if (amd) {  // That number stays the same from one release to the next.
      version += " of HIP " + std::to_string(hip::release());
      return;
    }
    is_old = std::pair(major, minor) < std::pair(12, 9);
    // NVRTC opens this library by its bare name, which a wheel's folder does not answer to.
    const auto builtins = folder_of(get_version.address()) / ("libnvrtc-builtins.so." + number);
    dlopen(builtins.c_str(), RTLD_NOW);
  }

  void check(int status, const std::string& detail = "") const {
    if (status != 0) {
      throw std::runtime_error(version + " failed: " + error_string(status) + detail);
    }
  }

  [[nodiscard]] std::string read(void* program, const Symbol<int(void*, std::size_t*)>& get_size,
                                 const Symbol<int(void*, char*)>& get) const {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    if (size > 0) check(get(program, bytes.data()));
    return bytes;
  }
};

const Compiler& compiler(const Target& target) {
  static Once<Target, Compiler> compilers;
  return compilers.get(target, [&] { return Compiler(target); });
}

}  // namespace

std::string compiler_version(const Target& target) { return compiler(target).version; }

std::vector<std::string> compiler_options(const Program& program) {
  const bool amd = program.target.vendor == Vendor::amd;
  std::vector<std::string> options = program.defines;
  const auto add = [&](std::initializer_list<std::string> more) {
    options.insert(options.end(), more);
  };
  if (amd) {
    // Atomic additions are "unsafe" only in memory that a host shares while the kernel runs.
    add({"--offload-arch=" + program.target.name(), "-std=c++20", "-O3", "-munsafe-fp-atomics",
         "-DFOVEAL_AMD"});
  } else {
    add({"-arch=" + compiler(program.target).target.name(), "-std=c++20", "-default-device",
         "--ptxas-options=-v"});
  }
  if (is_switched_on("FOVEAL_LINEINFO")) add({amd ? "-gline-tables-only" : "-lineinfo"});
  return options;
}

Compiled compile(const Program& program) {
  const Compiler& rtc = compiler(program.target);
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Source& source : sources()) {
    names.push_back(source.name);
    texts.push_back(source.text);
  }
  const std::vector<std::string> words = compiler_options(program);
  std::vector<const char*> options;
  options.reserve(words.size());
  for (const std::string& option : words) options.push_back(option.c_str());

  const std::string text = "#include \"" + program.file + "\"\n";
  void* handle = nullptr;
  rtc.check(rtc.create(&handle, text.c_str(), "variant.cu", static_cast<int>(names.size()),
                       texts.data(), names.data()));
  const auto destroy = [&](void* created) { rtc.destroy(&created); };
  const std::unique_ptr<void, decltype(destroy)> owner(handle, destroy);

  const int status = rtc.compile(handle, static_cast<int>(options.size()), options.data());
  std::string log = rtc.read(handle, rtc.log_size, rtc.log);
  std::erase(log, '\0');
  rtc.check(status, " in " + program.file + "\n" + log);
  const bool flawed = log.find("Potential Performance Loss") != std::string::npos ||
                      log.find(" 0 bytes spill stores") == std::string::npos;
  return {rtc.read(handle, rtc.binary_size, rtc.binary), log,
          flawed && rtc.is_old && program.target.specific};
}

}  // namespace foveal::gpu
