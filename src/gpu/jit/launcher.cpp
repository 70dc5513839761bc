#include "gpu/jit/launcher.h"

#include <algorithm>
#include <cstdio>
#include <tuple>

#include "gpu/jit/cache.h"
#include "gpu/jit/once.h"

namespace foveal::gpu {
namespace {

bool logs() {
  static const bool on = is_switched_on("FOVEAL_LOG");
  return on;
}

/// Threads that drive different GPUs share one compilation.
Module module_of(const Stream& stream, const Program& program) {
  static Once<std::tuple<Target, std::string>, std::string> binaries;
  static Once<std::tuple<const Gpu*, const std::string*>, Module> modules;
  const std::string& binary =
      binaries.get({program.target, program.name}, [&] { return cached_binary(program); });
  return modules.get({&stream.gpu(), &binary},
                     [&] { return stream.runtime().load_module(binary); });
}

}  // namespace

// Ring steps use no programmatic dependent launch: a waiting kernel would occupy NCCL's SMs.
Launcher::Launcher(const Call& call, const Target& target, void* stream)
    : call_(call), target_(target), stream_(call.device, stream, !call.ring_step.given()) {}

int Launcher::usable_sms() const {
  constexpr int kForCommunication = 8;
  const int all = gpu().sms;
  return call_.ring_step.given() ? all - std::min(kForCommunication, all / 16) : all;
}

void Launcher::launch(const Program& program, const char* kernel, Grid grid,
                      const void* params) const {
  if (grid.blocks == 0) return;
  static Once<std::tuple<const Gpu*, const Program*, const void*>, Function> functions;
  Function function = functions.get({&gpu(), &program, kernel}, [&] {
    if (logs()) std::fprintf(stderr, "foveal: load %s %s\n", program.name.c_str(), kernel);
    return stream_.runtime().find_function(module_of(stream_, program), kernel, grid);
  });
  if (call_.load_only) return;
  if (logs()) {
    std::fprintf(stderr, "foveal: launch %s %s on %s: %lld x %d threads, %d bytes shared%s\n",
                 program.name.c_str(), kernel, target_.name().c_str(), i64{grid.blocks},
                 grid.threads, grid.shared_bytes, program.tiles.c_str());
  }
  stream_.launch(function, grid, params);
}

void Launcher::launch(const Helper& helper, const char* kernel, Grid grid,
                      const void* params) const {
  static Once<std::tuple<const Helper*, Target, DType>, Program> programs;
  const auto make = [&] { return helper.program(target_, call_.dtype); };
  launch(programs.get({&helper, target_, call_.dtype}, make), kernel, grid, params);
}

}  // namespace foveal::gpu
