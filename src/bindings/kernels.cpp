// The kernel compiler and cache, which work without a GPU.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/module.h"
#include "gpu/cache.h"
#include "gpu/variants.h"

namespace foveal::bindings {
namespace {

gpu::Program program_named(const std::string& name) {
  auto programs = gpu::all_programs();
  const auto found = programs.find(name);
  if (found == programs.end()) throw std::invalid_argument("there is no kernel variant " + name);
  return found->second;
}

}  // namespace

void bind_kernels(nanobind::module_& module) {
  const nanobind::call_guard<nanobind::gil_scoped_release> without_gil;
  module.def("add_compiler_folder", gpu::add_compiler_folder);
  module.def("compiler_version", gpu::compiler_version);
  module.def("cache_folder", gpu::cache_folder);
  module.def("compilations", gpu::compilations);
  module.def("variants", [] {
    std::vector<std::string> names;
    for (const auto& [name, program] : gpu::all_programs()) names.push_back(name);
    return names;
  });
  module.def(
      "warm", [](const std::string& name) { gpu::cached_binary(program_named(name)); },
      without_gil);
  module.def(
      "compiler_report",
      [](const std::string& name) { return gpu::compile(program_named(name)).log; }, without_gil);
}

}  // namespace foveal::bindings
