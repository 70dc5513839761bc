#include "gpu/hopper/tilings.h"

#include <algorithm>
#include <array>
#include <span>

#include "gpu/hopper/split/tilings.h"

namespace foveal::gpu::hopper {
namespace {

constexpr bool kShared = false;
constexpr bool kRegs = true;

// Smallest head sizes first. docs/kernels.md derives these from registers and shared memory.
// Columns: pass, D, Dv; warpgroups, tile rows; stages of scores, values and residents; where the
// resident operands of scores and of values stay; early groups; ping-pong section.
// clang-format off
constexpr std::array kTilings{
    Tiling{Pass::forward,  64,  64,  3, 96,  5, 5, 2, kRegs,   kShared, 0, Section::gemms},
    Tiling{Pass::forward,  128, 128, 2, 128, 3, 3, 1, kRegs,   kShared, 0, Section::gemms},
    Tiling{Pass::forward,  192, 128, 2, 128, 2, 2, 1, kShared, kShared, 0, Section::gemms},
    Tiling{Pass::forward,  256, 256, 2, 80,  2, 2, 1, kShared, kShared, 0, Section::gemms},
    Tiling{Pass::dq,       64,  64,  3, 64,  4, 4, 2, kRegs,   kRegs,   2, Section::none},
    Tiling{Pass::dq,       128, 128, 2, 64,  4, 4, 1, kRegs,   kRegs,   2, Section::gemms},
    Tiling{Pass::dq,       192, 128, 2, 64,  3, 2, 1, kShared, kRegs,   2, Section::gemms},
    Tiling{Pass::dq,       256, 256, 2, 64,  2, 1, 1, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dk_dv,    64,  64,  2, 128, 4, 4, 2, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dk_dv,    128, 128, 2, 80,  4, 3, 1, kShared, kShared, 3, Section::gemms},
    Tiling{Pass::dk_dv,    192, 128, 2, 48,  4, 4, 1, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dq_dk_dv, 64,  64,  2, 128, 3, 2, 1, kShared, kShared, 4, Section::gemms},
    Tiling{Pass::dq_dk_dv, 128, 128, 2, 64,  3, 3, 1, kShared, kShared, 1, Section::gemms},
};

// Where rows see few keys, a narrower tile computes fewer masked scores, and where documents have
// few rows, a shorter block does. A taller block has one more warpgroup to hide the softmax, and
// shares K and V among more rows. The costs are fitted to timings on an H200.
constexpr Alternative kNarrowForward
    {{Pass::forward,  64,  64,  3, 80,  6, 6, 2, kRegs,   kShared, 0, Section::exponentials}, "-narrow", {1.18, 160}};
constexpr std::array<Alternative, 6> kPlainForwards{{
    {{Pass::forward,  32,  32,  4, 80,  6, 6, 2, kShared, kShared, 0, Section::gemms},        "-tall",   {0.9,  220}},
    {{Pass::forward,  64,  64,  4, 64,  6, 6, 2, kShared, kShared, 0, Section::gemms},        "-tall",   {0.97, 215}},
    {{Pass::forward,  64,  64,  2, 112, 4, 4, 2, kRegs,   kShared, 0, Section::exponentials}, "-short",  {1.14, 240}},
    {{Pass::forward,  128, 128, 3, 64,  4, 4, 2, kShared, kShared, 0, Section::gemms},        "-tall",   {0.98, 160}},
    {{Pass::forward,  192, 128, 3, 64,  4, 3, 1, kShared, kShared, 0, Section::gemms},        "-tall",   {0.97, 150}},
    {{Pass::forward,  192, 128, 2, 80,  3, 3, 1, kRegs,   kShared, 0, Section::gemms},        "-narrow", {1.06, 160}},
}};

// With fp8 and no score options, these also take V in e4m3: see Options::fp8_values().
constexpr std::array kFp8Tilings{
    Tiling{Pass::forward,  128, 128, 2, 128, 4, 4, 2, kShared, kShared, 0, Section::none},
    Tiling{Pass::forward,  192, 128, 2, 128, 3, 3, 2, kShared, kShared, 0, Section::none},
};

// Score options need registers that these tilings' counterparts lack.
constexpr std::array kRoomyTilings{
    Tiling{Pass::forward,  64,  64,  2, 128, 4, 4, 2, kShared, kShared, 0, Section::none},
    Tiling{Pass::forward,  128, 128, 2, 128, 2, 2, 2, kShared, kShared, 0, Section::gemms},
    Tiling{Pass::dq,       64,  64,  2, 96,  4, 4, 2, kRegs,   kRegs,   2, Section::none},
    Tiling{Pass::dq,       128, 128, 2, 64,  4, 4, 1, kShared, kRegs,   2, Section::gemms},
    Tiling{Pass::dq,       256, 256, 2, 48,  2, 2, 1, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dk_dv,    64,  64,  2, 80,  6, 6, 2, kShared, kShared, 2, Section::none},
    Tiling{Pass::dk_dv,    128, 128, 2, 64,  4, 4, 1, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dk_dv,    192, 128, 2, 32,  6, 6, 1, kShared, kShared, 1, Section::gemms},
    Tiling{Pass::dq_dk_dv, 64,  64,  2, 128, 3, 2, 1, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dq_dk_dv, 128, 128, 2, 64,  3, 2, 1, kShared, kShared, 1, Section::gemms},
};

// A 16-bit bias without other options leaves more room than the last table assumes.
constexpr std::array kLeanBiasTilings{
    Tiling{Pass::forward,  128, 128, 2, 128, 2, 2, 2, kShared, kShared, 0, Section::gemms},
    Tiling{Pass::dq,       128, 128, 2, 64,  3, 3, 1, kRegs,   kRegs,   2, Section::gemms},
    Tiling{Pass::dk_dv,    128, 128, 2, 64,  3, 3, 1, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dbias,    128, 128, 2, 128, 1, 1, 0, kShared, kShared, 2, Section::none},
    Tiling{Pass::dbias,    256, 256, 2, 64,  1, 1, 0, kShared, kShared, 2, Section::none},
};

// A bias also needs shared memory.
constexpr std::array kBiasTilings{
    Tiling{Pass::forward,  64,  64,  2, 128, 3, 3, 2, kShared, kShared, 0, Section::none},
    Tiling{Pass::forward,  128, 128, 2, 80,  3, 3, 1, kRegs,   kShared, 0, Section::gemms},
    Tiling{Pass::forward,  192, 128, 2, 80,  2, 2, 1, kShared, kShared, 0, Section::gemms},
    Tiling{Pass::forward,  256, 256, 2, 48,  2, 2, 1, kShared, kShared, 0, Section::gemms},
    Tiling{Pass::dq,       64,  64,  2, 64,  4, 4, 2, kRegs,   kRegs,   2, Section::none},
    Tiling{Pass::dq,       128, 128, 2, 48,  4, 3, 1, kShared, kRegs,   2, Section::gemms},
    Tiling{Pass::dq,       192, 128, 2, 48,  3, 2, 1, kShared, kRegs,   2, Section::gemms},
    Tiling{Pass::dq,       256, 256, 2, 32,  2, 2, 1, kShared, kShared, 1, Section::gemms},
    Tiling{Pass::dk_dv,    64,  64,  2, 80,  4, 4, 2, kShared, kShared, 2, Section::none},
    Tiling{Pass::dk_dv,    128, 128, 2, 48,  4, 4, 1, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dk_dv,    192, 128, 2, 32,  5, 5, 1, kShared, kShared, 1, Section::gemms},
    Tiling{Pass::dbias,    64,  64,  2, 96,  3, 2, 0, kShared, kShared, 2, Section::none},
    Tiling{Pass::dbias,    128, 128, 2, 96,  2, 1, 0, kShared, kShared, 2, Section::none},
    Tiling{Pass::dbias,    192, 128, 2, 96,  1, 1, 0, kShared, kShared, 2, Section::none},
    Tiling{Pass::dbias,    256, 256, 2, 32,  1, 1, 0, kShared, kShared, 2, Section::none},
};

// With `select`, beside split kernels. Where keys are resident, a tile's queries can be an item.
constexpr std::array kSelectTilings{
    Tiling{Pass::forward,  64,  64,  2, 128, 4, 4, 2, kShared, kShared, 0, Section::none},
    Tiling{Pass::forward,  128, 128, 2, 128, 3, 2, 2, kShared, kShared, 0, Section::gemms},
    Tiling{Pass::forward,  256, 256, 2, 64,  3, 2, 1, kShared, kShared, 0, Section::gemms},
    Tiling{Pass::dq,       64,  64,  2, 96,  4, 4, 2, kRegs,   kRegs,   2, Section::none},
    Tiling{Pass::dq,       128, 128, 2, 64,  4, 4, 1, kRegs,   kRegs,   2, Section::gemms},
    Tiling{Pass::dq,       256, 256, 2, 48,  2, 2, 1, kShared, kShared, 2, Section::gemms},
    Tiling{Pass::dk_dv,    64,  64,  2, 64,  6, 6, 2, kShared, kShared, 2, Section::none},
    Tiling{Pass::dk_dv,    128, 128, 2, 64,  4, 4, 1, kShared, kShared, 2, Section::gemms},
};

// Where a selection is of tiles of 64, an item of 128 rows would compute the union of two lists.
constexpr std::array kNarrowSelectTilings{
    Tiling{Pass::forward,  128, 128, 1, 64,  3, 3, 1, kRegs,   kShared, 0, Section::none},
    Tiling{Pass::dq,       128, 128, 1, 64,  2, 2, 1, kShared, kRegs,   2, Section::none},
    Tiling{Pass::dk_dv,    128, 128, 1, 64,  2, 2, 1, kShared, kShared, 2, Section::none},
};
// clang-format on

/// `general`'s counterpart in `table`, or else itself.
Tiling replaced(const Tiling& general, std::span<const Tiling> table) {
  for (const Tiling& tiling : table) {
    if (tiling.pass == general.pass && tiling.dim == general.dim) return tiling;
  }
  return general;
}

std::vector<Tiling> revised(std::span<const Tiling> general, std::span<const Tiling> replacements) {
  std::vector<Tiling> table;
  for (const Tiling& tiling : general) table.push_back(replaced(tiling, replacements));
  return table;
}

/// The fused pass has registers for one score option, and no shared memory for a bias.
bool fuses_with(Options options) {
  return int{options.softcap} + int{options.alibi} + int{options.dropout} == 1 && !options.mask &&
         !options.maps_rows();
}

std::span<const Tiling> table_for(Options options) {
  static const std::vector<Tiling> roomy = revised(kTilings, kRoomyTilings);
  static const std::vector<Tiling> unfused = [] {
    std::vector<Tiling> table = roomy;
    std::erase_if(table, [](const Tiling& tiling) { return is_fused(tiling.pass); });
    return table;
  }();
  static const std::vector<Tiling> lean = revised(kBiasTilings, kLeanBiasTilings);
  static const std::vector<Tiling> fp8 = revised(kTilings, kFp8Tilings);
  if (options.fp8 && !options.any() && !options.mask) return fp8;
  const bool others = options.softcap || options.alibi || options.dropout || options.decoded;
  if (options.bias && !others) return lean;
  if (options.bias_bytes() > 0) return kBiasTilings;
  if (others) return fuses_with(options) ? roomy : unfused;
  return kTilings;
}

/// The head sizes between those of the tables. wgmma takes any multiple of 16.
constexpr std::array kOtherSizes{32, 48, 80, 96, 112, 160, 192, 224};

/// The tilings of the table's smallest head sizes that hold `size`, with narrower GEMMs.
std::vector<Tiling> trimmed(std::span<const Tiling> table, int size) {
  const auto holds = [&](const Tiling& tiling) { return size <= tiling.dim_v; };
  const auto smallest = std::ranges::find_if(table, holds);
  std::vector<Tiling> tilings;
  for (Tiling tiling : table) {
    if (smallest == table.end() || tiling.dim != smallest->dim) continue;
    tiling.dim = tiling.dim_v = size;
    tilings.push_back(tiling);
  }
  return tilings;
}

/// The registers of a thread that hold matrices.
int matrix_registers(const Tiling& t) {
  const int resident = (t.score_operand_in_registers ? t.dim / 4 : 0) +
                       (t.value_operand_in_registers ? t.dim_v / 4 : 0);
  if (t.pass == Pass::forward) return resident + t.dim_v / 2 + t.tile_rows * 3 / 4;
  if (t.pass == Pass::dq) return resident + t.dim / 2 + t.tile_rows;
  if (t.pass == Pass::precise_dq) return resident + t.launch_columns() + t.tile_rows;
  const int statistics = t.tile_rows > 80 ? 16 : 0;  // A wide tile of queries has more of them.
  return resident + (t.dim + t.dim_v) / 2 + t.tile_rows + statistics;
}

/// For equal head sizes, with room for barriers and row statistics.
int shared_bytes(const Tiling& t) {
  const int row = ceil_div(t.dim, kPanelColumns) * kPanelColumns * 2;
  const int residents = !needs_dp(t.pass) ? 1 : t.writes_statistics() ? 3 : 2;
  const int dq = is_fused(t.pass) ? t.block_rows() * 4 * (t.tile_rows + t.dq_columns()) : 0;
  const int rest = 1024 + (t.queries_resident() ? 0 : 8 * t.tile_rows * (t.score_stages + 1));
  return row * (residents * t.resident_stages * t.block_rows() +
                (t.score_stages + t.value_stages) * t.tile_rows) +
         dq + rest;
}

/// Gives it the widest tiles that fit the registers, and shared memory with that many stages.
Tiling with_widest_tiles(Tiling t, int stages) {
  int registers = t.pass == Pass::dq || t.pass == Pass::precise_dq ? 192 : 208;
  if (t.warpgroups == 3) registers = t.pass == Pass::forward ? 120 : 128;
  t.score_stages = t.value_stages = stages;
  t.tile_rows = 128;
  while (matrix_registers(t) > registers || shared_bytes(t) > kSharedBytes) t.tile_rows -= 16;
  return t;
}

Tiling with_most_stages(Tiling t, int limit) {
  t.score_stages = t.value_stages = limit;
  while (shared_bytes(t) > kSharedBytes) {
    --(t.value_stages == t.score_stages ? t.value_stages : t.score_stages);
  }
  return t;
}

/// A third warpgroup hides more of the softmax, and Q in registers spares shared memory's
/// bandwidth. Either is worth somewhat narrower tiles.
Tiling derived_forward(Tiling t) {
  struct Form {
    int warpgroups;
    bool q_in_registers;
    int least_tile_rows;
  };
  for (const Form form : {Form{3, kRegs, 80}, {3, kShared, 96}, {2, kRegs, 112}, {2, kShared, 0}}) {
    t.warpgroups = form.warpgroups;
    t.score_operand_in_registers = form.q_in_registers;
    t = with_widest_tiles(t, 2);
    if (t.tile_rows >= form.least_tile_rows) break;
  }
  return t;
}

/// The backward wants three stages more than it wants tiles wider than 64.
Tiling derived_backward(Tiling t) {
  if (is_fused(t.pass)) {  // Its tiles are fixed, so V takes the spare registers.
    t.value_operand_in_registers = matrix_registers(t) + t.dim_v / 4 <= 192;
    t.early_groups = 2;
    return t;
  }
  const int rows = std::min(with_widest_tiles(t, 2).tile_rows, 64);
  t = with_widest_tiles(t, 3);
  t.tile_rows = std::max(t.tile_rows, rows);
  return t;
}

/// For a head size without score options.
std::vector<Tiling> derived(int size) {
  std::vector<Tiling> tilings = trimmed(kTilings, size);
  if (size == 160) {  // dk and dv still fit the registers together.
    tilings.push_back(
        {Pass::dk_dv, size, size, 2, 0, 0, 0, 1, kShared, kShared, 2, Section::gemms});
  }
  for (Tiling& t : tilings) {
    t = with_most_stages(t.pass == Pass::forward ? derived_forward(t) : derived_backward(t), 5);
  }
  return tilings;
}

/// From a tiling of Pass::dq. The second accumulator takes the registers of the resident operands.
Tiling precise(Tiling t, Options options) {
  t.pass = Pass::precise_dq;
  t.warpgroups = 2;
  t.ping_pong = Section::gemms;
  t.score_operand_in_registers = t.value_operand_in_registers = t.dim <= 64 && !options.any();
  if (t.dim <= 128 && !options.any() && !options.mask)
    return with_most_stages(with_widest_tiles(t, 3), 4);
  if (t.value_stages == 1) return with_widest_tiles(t, 2);
  if (options.any()) t.tile_rows = std::min(t.tile_rows, options.softcap && t.dim > 64 ? 48 : 64);
  while (matrix_registers(t) > 192) t.tile_rows -= 16;
  return t;
}

/// From a tiling that stores dS. The more rows share a tile of K, the less L2 must deliver.
Tiling stored_dq(const Tiling& keys) {
  Tiling t{Pass::stored_dq, keys.dim, keys.dim_v,   0, Slab::kKeys, 0, 0, 0, kShared,
           kShared,         0,        Section::none};
  t.warpgroups = t.launch_columns() <= 192 ? 3 : 2;
  const int stage =
      tile_bytes(t.tile_rows, t.launch_columns()) + tile_bytes(t.block_rows(), t.tile_rows);
  t.score_stages = (kSharedBytes - 1024) / stage;
  return t;
}

/// Other calls with `select` are left to the portable kernels.
bool only_selects(Options options) {
  return !options.any() && !options.ring && !options.fp8 && !options.mask;
}

std::vector<Tiling> select_tilings(Options options) {
  if (!only_selects(options)) return {};
  std::vector<Tiling> tilings = wide_select_tilings(options);
  tilings.insert(tilings.end(), kSelectTilings.begin(), kSelectTilings.end());
  tilings.push_back(split_key_tiling(256, options));
  return tilings;
}

}  // namespace

std::vector<Tiling> tilings_for(Options options) {
  if (options.select) return select_tilings(options);
  const std::span<const Tiling> table = table_for(options);
  std::vector<Tiling> tilings(table.begin(), table.end());
  const std::vector<Tiling> wide = wide_tilings(options);
  tilings.insert(tilings.end(), wide.begin(), wide.end());
  if (options.fp8) return tilings;
  tilings.push_back(split_key_tiling(256, options));
  for (const int size : kOtherSizes) {
    const std::vector<Tiling> more = options.any() ? trimmed(table, size) : derived(size);
    tilings.insert(tilings.end(), more.begin(), more.end());
    if (std::ranges::count(more, Pass::dk_dv, &Tiling::pass) == 0)
      tilings.push_back(split_key_tiling(size, options));
  }
  for (const Tiling& tiling : std::vector(tilings)) {
    if (tiling.pass == Pass::dq && tiling.dim <= 256) tilings.push_back(precise(tiling, options));
    if (tiling.stores_ds(options) && !tiling.split.values_in_keys)
      tilings.push_back(stored_dq(tiling));
  }
  return tilings;
}

std::vector<Alternative> alternatives_for(Options options) {
  std::vector<Alternative> all;
  if (options.any() || (options.select && !only_selects(options))) return all;
  if (options.select) {
    for (const Tiling& tiling : kNarrowSelectTilings) all.push_back({tiling, "-narrow", {}});
    return all;
  }
  all.push_back(kNarrowForward);
  for (const int size : kOtherSizes) {
    if (size >= 64 || options.fp8) break;
    Tiling& tiling = all.emplace_back(kNarrowForward).tiling;
    tiling.dim = tiling.dim_v = size;
  }
  for (const Alternative& form : kPlainForwards) {
    // Tile lists and ring steps need more registers, and get only the one that pays the most.
    const bool plain = !options.mask && !options.ring;
    if (!options.fp8 && (plain || form.tiling.dim == 128)) all.push_back(form);
  }
  return all;
}

}  // namespace foveal::gpu::hopper
