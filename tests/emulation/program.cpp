#include "program.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <span>

namespace emulation {
namespace {

namespace fs = std::filesystem;

std::string own_library() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&own_library), &info);
  return info.dli_fname;
}

/// Makes each kernel take its parameter by reference, so that one call suits all.
std::string by_reference(std::string text) {
  const std::string mark = "const __grid_constant__ ";
  for (auto at = text.find(mark); at != std::string::npos; at = text.find(mark)) {
    text.insert(text.find(' ', at + mark.size()), "&").replace(at, mark.size(), "const ");
  }
  return text;
}

std::string argument(const std::string& word) { return " '" + word + "'"; }

}  // namespace

Program::Program(const char* source, int count, const char* const* texts, const char* const* names)
    : files{{"main.cpp", source}} {
  for (int i = 0; i < count; ++i) files[names[i]] = by_reference(texts[i]);
}

bool Program::compile(int count, const char* const* options) {
  std::string folder = fs::path(own_library()).replace_filename("program-XXXXXX");
  if (mkdtemp(folder.data()) == nullptr) return false;
  code = folder + "/code.so";
  // The process has the standard libraries, and linking them would take as long as compiling.
  std::string command = "cd" + argument(folder) +
                        " && " EMULATION_COMPILER
                        " -std=c++20 -O0 -shared -nostdlib -fPIC -fvisibility=hidden -I. -I" +
                        argument(EMULATION_SOURCES) + " -include builtins.h main.cpp -o code.so" +
                        argument(own_library());
  for (const std::string option : std::span(options, count)) {
    if (option.starts_with("-D")) command += argument(option);
    if (option == "--offload-arch=gfx90a") command += " -D__gfx90a__";
    if (option.starts_with("-arch=sm_")) {
      // All but the wave's primitives is then as on AMD, where a warp is half a wave.
      command += " -DFOVEAL_AMD";
      const std::string portable = "gpu/portable/wave/";
      files[portable + "amd.cuh"] = "#include \"nvidia.cuh\"\n";
      files[portable + "ptx.cuh"] = "#include <ptx.cuh>\n";
    }
  }
  for (const auto& [name, text] : files) {
    const fs::path path = fs::path(folder) / name;
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  const bool compiled = std::system((command + " 2> log").c_str()) == 0;
  std::ifstream report(folder + "/log");
  log.assign(std::istreambuf_iterator<char>(report), {});
  return compiled;
}

void* load(const void* code) { return dlopen(static_cast<const char*>(code), RTLD_NOW); }

Kernel* Kernel::find(void* module, const char* name) {
  const Launch launch{reinterpret_cast<void (*)(const void*)>(dlsym(module, name)),
                      reinterpret_cast<void (*)()>(dlsym(module, "spoil_shared_memory")), nullptr,
                      0, 0};
  return launch.kernel != nullptr ? new Kernel{launch, 48 << 10} : nullptr;
}

void Kernel::run(unsigned blocks, unsigned threads, const void* params) const {
  emulation::run({launch.kernel, launch.spoil_shared_memory, params, blocks, threads});
}

}  // namespace emulation
