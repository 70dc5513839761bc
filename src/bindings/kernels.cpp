// The kernel compilers and cache, which work without a GPU.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/module.h"
#include "gpu/cache.h"
#include "gpu/variants.h"

namespace foveal::bindings {
namespace {

using Name = const std::string&;

gpu::Target target_named(Name name) {
  if (const auto target = gpu::Target::named(name)) return *target;
  throw std::invalid_argument("the target is " + name + "; expected " + gpu::kSupportedTargets);
}

gpu::Program program_named(Name name, Name target) {
  auto programs = gpu::all_programs(target_named(target));
  const auto found = programs.find(name);
  if (found == programs.end()) throw std::invalid_argument("there is no kernel variant " + name);
  return found->second;
}

std::vector<std::string> variants(Name target) {
  std::vector<std::string> names;
  for (const auto& [name, program] : gpu::all_programs(target_named(target))) names.push_back(name);
  return names;
}

/// The name and the architecture of each.
std::vector<std::pair<std::string, std::string>> rocm_cards() {
  std::vector<std::pair<std::string, std::string>> cards;
  for (int index = 0; index < gpu::hip_runtime().card_count(); ++index) {
    const gpu::Card card = gpu::hip_runtime().card(index);
    cards.emplace_back(card.name, card.architecture);
  }
  return cards;
}

}  // namespace

void bind_kernels(nanobind::module_& module) {
  const nanobind::call_guard<nanobind::gil_scoped_release> without_gil;
  const nanobind::arg variant("variant");
  const auto target = nanobind::arg("target") = gpu::kHopper.name();
  module.def("add_compiler_folder", gpu::add_compiler_folder);
  module.def("cache_folder", gpu::cache_folder);
  module.def("compilations", gpu::compilations);
  module.def("rocm_cards", rocm_cards);
  module.def("variants", variants, target);
  module.def(
      "compiler_version", [](Name on) { return gpu::compiler_version(target_named(on).vendor); },
      target);
  module.def(
      "program",
      [](Name name, Name on) {
        const gpu::Program program = program_named(name, on);
        return std::pair(program.file, program.options);
      },
      variant, target);
  module.def(
      "warm", [](Name name, Name on) { gpu::cached_binary(program_named(name, on)); }, variant,
      target, without_gil);
  module.def(
      "compiler_report",
      [](Name name, Name on) { return gpu::compile(program_named(name, on)).log; }, variant, target,
      without_gil);
}

}  // namespace foveal::bindings
