#include "gpu/portable/tilings.h"

#include <algorithm>
#include <array>
#include <span>

namespace foveal::gpu::portable {
namespace {

constexpr bool kShared = false;
constexpr bool kRegs = true;

// Smallest head sizes first. Of a pass's rows for one head size, a target takes the first whose
// blocks fit its shared memory. docs/portable.md has the reasons.
// Columns: pass, D, Dv; waves, parts, rows of a wave; rows of a tile and of a step; stages; where
// the resident operands of scores and of values stay; blocks; slices, if several.
// Pass::precise_dq has two accumulators, so after its own rows it tries those of Pass::dk_dv.
// clang-format off
constexpr std::array kNvidiaTilings{
    Tiling{Pass::forward,  64,  64,  4, 1, 32, 64, 64, 2, kShared, kShared, 3},
    Tiling{Pass::forward,  64,  64,  4, 1, 32, 64, 64, 2, kRegs,   kShared, 2},
    Tiling{Pass::dq,       64,  64,  4, 1, 32, 64, 32, 2, kRegs,   kRegs,   2},
    Tiling{Pass::dk_dv,    64,  64,  4, 1, 32, 64, 32, 2, kShared, kShared, 2},
    Tiling{Pass::dk_dv,    64,  64,  4, 1, 16, 64, 32, 2, kRegs,   kRegs,   2},
    Tiling{Pass::dq_dk_dv, 64,  64,  4, 1, 32, 64, 32, 2, kShared, kShared, 2},
    Tiling{Pass::dq_dk_dv, 64,  64,  8, 2, 32, 64, 32, 2, kShared, kShared, 1},
    Tiling{Pass::dbias,    64,  64,  8, 1, 16, 64, 64, 1, kShared, kShared, 1},

    Tiling{Pass::forward,  128, 128, 4, 1, 32, 64, 64, 2, kShared, kShared, 2},
    Tiling{Pass::forward,  128, 128, 8, 1, 32, 64, 64, 2, kShared, kShared, 1},
    Tiling{Pass::forward,  128, 128, 8, 1, 16, 64, 64, 2, kRegs,   kShared, 1},
    Tiling{Pass::dq,       128, 128, 4, 1, 32, 32, 32, 2, kShared, kShared, 2},
    Tiling{Pass::dq,       128, 128, 8, 1, 16, 64, 64, 2, kRegs,   kRegs,   1},
    Tiling{Pass::dk_dv,    128, 128, 4, 1, 16, 64, 64, 2, kShared, kShared, 2},
    Tiling{Pass::dk_dv,    128, 128, 8, 1, 16, 64, 64, 2, kShared, kShared, 1},
    Tiling{Pass::dk_dv,    128, 128, 8, 1, 16, 32, 32, 2, kShared, kRegs,   1},
    Tiling{Pass::dq_dk_dv, 128, 128, 8, 2, 32, 64, 32, 2, kShared, kShared, 1},
    Tiling{Pass::dq_dk_dv, 128, 128, 8, 2, 16, 64, 32, 1, kShared, kShared, 1},
    Tiling{Pass::dbias,    128, 128, 8, 1, 16, 32, 32, 1, kShared, kShared, 1},

    Tiling{Pass::forward,  192, 128, 4, 1, 32, 32, 32, 2, kShared, kShared, 2},
    Tiling{Pass::forward,  192, 128, 8, 1, 16, 64, 64, 2, kRegs,   kShared, 1},
    Tiling{Pass::dq,       192, 128, 4, 1, 16, 32, 32, 2, kRegs,   kRegs,   2},
    Tiling{Pass::precise_dq, 192, 128, 8, 1, 16, 32, 32, 2, kRegs, kRegs,   1, 2},
    Tiling{Pass::dk_dv,    192, 128, 8, 1, 16, 32, 32, 2, kShared, kShared, 1},
    Tiling{Pass::dk_dv,    192, 128, 4, 1, 16, 32, 32, 2, kShared, kShared, 1},
    Tiling{Pass::dbias,    192, 128, 8, 1, 16, 32, 32, 1, kShared, kRegs,   1},

    Tiling{Pass::forward,  256, 256, 8, 1, 16, 64, 64, 2, kShared, kShared, 1},
    Tiling{Pass::forward,  256, 256, 8, 1, 16, 32, 32, 2, kRegs,   kShared, 1},
    Tiling{Pass::dq,       256, 256, 8, 1, 16, 32, 32, 2, kShared, kShared, 1},
    Tiling{Pass::dq,       256, 256, 8, 1, 16, 16, 16, 1, kRegs,   kShared, 1},
    Tiling{Pass::precise_dq, 256, 256, 8, 1, 16, 32, 32, 2, kRegs, kRegs,   1, 2},
    Tiling{Pass::precise_dq, 256, 256, 8, 1, 16, 16, 16, 2, kRegs, kRegs,   1, 2},
    Tiling{Pass::dk,       256, 256, 8, 1, 16, 32, 32, 2, kShared, kShared, 1},
    Tiling{Pass::dk,       256, 256, 8, 1, 16, 16, 16, 1, kRegs,   kShared, 1},
    Tiling{Pass::dv,       256, 256, 8, 1, 16, 64, 64, 2, kShared, kShared, 1},
    Tiling{Pass::dv,       256, 256, 8, 1, 16, 32, 32, 2, kRegs,   kShared, 1},
    Tiling{Pass::dq_dk_dv, 256, 256, 8, 2, 16, 64, 32, 2, kShared, kShared, 1},
    Tiling{Pass::dq_dk_dv, 256, 256, 8, 2, 16, 64, 32, 1, kShared, kShared, 1},
    Tiling{Pass::dbias,    256, 256, 8, 1, 16, 32, 32, 1, kShared, kShared, 1},
    Tiling{Pass::dbias,    256, 256, 8, 1, 16, 16, 16, 1, kShared, kRegs,   1},

    Tiling{Pass::forward,  512, 512, 8, 1, 16, 16, 16, 2, kRegs,   kRegs,   1, 2},
    Tiling{Pass::dq,       512, 512, 8, 1, 16, 32, 32, 2, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dq,       512, 512, 8, 1, 16, 16, 16, 2, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dk_dv,    512, 512, 8, 1, 16, 16, 16, 2, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dbias,    512, 512, 8, 1, 16, 32, 32, 1, kRegs,   kRegs,   1},

    Tiling{Pass::forward,  576, 512, 8, 1, 16, 16, 16, 2, kRegs,   kRegs,   1, 2},
    Tiling{Pass::dq,       576, 512, 8, 1, 16, 32, 32, 2, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dq,       576, 512, 8, 1, 16, 16, 16, 2, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dk_dv,    576, 512, 8, 1, 16, 16, 16, 2, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dbias,    576, 512, 8, 1, 16, 32, 32, 1, kRegs,   kRegs,   1},
};

// AMD's waves have twice the registers or more, but little shared memory and no asynchronous copies.
constexpr std::array kAmdTilings{
    Tiling{Pass::forward,  64,  64,  4, 1, 32, 64, 64, 1, kRegs,   kShared, 2},
    Tiling{Pass::dq,       64,  64,  4, 1, 32, 64, 32, 1, kRegs,   kRegs,   2},
    Tiling{Pass::dk_dv,    64,  64,  4, 1, 32, 64, 32, 1, kRegs,   kRegs,   2},
    Tiling{Pass::dbias,    64,  64,  8, 1, 16, 64, 64, 1, kRegs,   kRegs,   1},

    Tiling{Pass::forward,  128, 128, 4, 1, 32, 32, 32, 1, kRegs,   kShared, 2},
    Tiling{Pass::dq,       128, 128, 4, 1, 16, 32, 32, 1, kRegs,   kRegs,   2},
    Tiling{Pass::dk_dv,    128, 128, 4, 1, 16, 32, 32, 1, kRegs,   kRegs,   2},
    Tiling{Pass::dbias,    128, 128, 8, 1, 16, 32, 32, 1, kRegs,   kRegs,   1},

    Tiling{Pass::forward,  192, 128, 4, 1, 16, 32, 32, 1, kRegs,   kShared, 2},
    Tiling{Pass::dq,       192, 128, 4, 1, 16, 32, 32, 1, kRegs,   kRegs,   2},
    Tiling{Pass::dk_dv,    192, 128, 4, 1, 16, 32, 32, 1, kRegs,   kRegs,   2},
    Tiling{Pass::dbias,    192, 128, 8, 1, 16, 32, 32, 1, kRegs,   kRegs,   1},

    Tiling{Pass::forward,  256, 256, 4, 1, 16, 32, 32, 1, kRegs,   kShared, 1},
    Tiling{Pass::dq,       256, 256, 4, 1, 16, 32, 32, 1, kRegs,   kRegs,   1},
    Tiling{Pass::dk_dv,    256, 256, 4, 1, 16, 32, 32, 1, kRegs,   kRegs,   1},
    Tiling{Pass::dbias,    256, 256, 8, 1, 16, 32, 32, 1, kRegs,   kRegs,   1},

    Tiling{Pass::forward,  512, 512, 8, 1, 16, 16, 16, 1, kRegs,   kRegs,   1, 2},
    Tiling{Pass::dq,       512, 512, 8, 1, 16, 16, 16, 1, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dk_dv,    512, 512, 8, 1, 16, 16, 16, 1, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dbias,    512, 512, 8, 1, 16, 16, 16, 1, kRegs,   kRegs,   1},

    Tiling{Pass::forward,  576, 512, 8, 1, 16, 16, 16, 1, kRegs,   kRegs,   1, 2},
    Tiling{Pass::dq,       576, 512, 8, 1, 16, 16, 16, 1, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dk_dv,    576, 512, 8, 1, 16, 16, 16, 1, kRegs,   kRegs,   1, 4},
    Tiling{Pass::dbias,    576, 512, 8, 1, 16, 16, 16, 1, kRegs,   kRegs,   1},
};
// clang-format on

std::span<const Tiling> table_of(const Target& target) {
  if (target.vendor == Vendor::amd) return kAmdTilings;
  return kNvidiaTilings;
}

/// Score options need registers. Terms and a softcap need so many that steps become shorter.
Tiling with_room_for(Options options, Tiling tiling) {
  if (options.any()) tiling.blocks = std::min(tiling.blocks, 2);
  if ((options.adds() || options.softcap) && tiling.pass != Pass::dbias) {
    tiling.step_rows = std::max(tiling.step_rows / 2, 16);
    if (tiling.slices > 1) tiling.tile_rows = tiling.step_rows;
  }
  return tiling;
}

std::optional<Tiling> first_fitting(Pass pass, int dim, Options options, const Target& target) {
  if (pass == Pass::dbias && options.bias_bytes() == 0) return std::nullopt;
  if (is_fused(pass) && options.select) return std::nullopt;
  for (Tiling row : table_of(target)) {
    if (row.pass == Pass::dk_dv && pass == Pass::precise_dq) row.pass = pass;
    if (row.pass != pass || row.dim != dim) continue;
    const Tiling tiling = with_room_for(options, row);
    if (tiling.blocks <= target.blocks_with(Layout(tiling, options).bytes)) return tiling;
  }
  return std::nullopt;
}

}  // namespace

std::vector<Tiling> tilings_for(Options options, const Target& target) {
  std::vector<Tiling> tilings;
  const auto add = [&](Pass pass, int dim) {
    const auto same = [&](const Tiling& other) { return other.pass == pass && other.dim == dim; };
    if (std::ranges::any_of(tilings, same)) return;
    if (const auto own = first_fitting(pass, dim, options, target)) tilings.push_back(*own);
  };
  for (const Tiling& row : table_of(target)) {
    add(row.pass, row.dim);
    if (row.pass == Pass::dq) add(Pass::precise_dq, row.dim);
  }
  return tilings;
}

}  // namespace foveal::gpu::portable
