#include "gpu/tilings.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

namespace foveal::gpu {
namespace {

using hopper::Pass;
using hopper::Tiling;
using hopper::Turn;

constexpr bool kShared = false;
constexpr bool kRegs = true;

// Smallest head sizes first. docs/kernels.md derives these from registers and shared memory.
// Columns: pass, D, Dv; warpgroups, tile rows; stages of scores, values and residents; where the
// resident operands of scores and of values stay; early groups; turn.
// clang-format off
constexpr std::array kTilings{
    Tiling{Pass::forward,  64,  64,  3, 96,  5, 5, 2, kRegs,   kShared, 0, Turn::products},
    Tiling{Pass::forward,  128, 128, 2, 128, 3, 3, 1, kRegs,   kShared, 0, Turn::products},
    Tiling{Pass::forward,  192, 128, 2, 128, 2, 2, 1, kShared, kShared, 0, Turn::products},
    Tiling{Pass::forward,  256, 256, 2, 80,  2, 2, 1, kShared, kShared, 0, Turn::products},
    Tiling{Pass::dq,       64,  64,  3, 64,  4, 4, 2, kRegs,   kRegs,   2, Turn::none},
    Tiling{Pass::dq,       128, 128, 2, 64,  4, 4, 1, kRegs,   kRegs,   2, Turn::products},
    Tiling{Pass::dq,       192, 128, 2, 64,  3, 2, 1, kShared, kRegs,   2, Turn::products},
    Tiling{Pass::dq,       256, 256, 2, 48,  2, 2, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dk_dv,    64,  64,  2, 128, 4, 4, 2, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dk_dv,    128, 128, 2, 80,  4, 3, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dk_dv,    192, 128, 2, 48,  4, 4, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dk,       256, 256, 2, 48,  2, 2, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dv,       256, 256, 2, 80,  2, 2, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dq_dk_dv, 64,  64,  2, 128, 3, 2, 1, kShared, kShared, 4, Turn::products},
    Tiling{Pass::dq_dk_dv, 128, 128, 2, 64,  3, 3, 1, kShared, kShared, 1, Turn::products},
};

// Where a window or chunk keeps rows short, less of a narrower tile is hidden.
constexpr i64 kNarrowReach = 512;
constexpr std::array kNarrowTilings{
    Tiling{Pass::forward,  64,  64,  3, 80,  6, 6, 2, kRegs,   kShared, 0, Turn::exponentials},
};

// With fp8 and no score options, these also take V in e4m3: see Options::fp8_values().
constexpr std::array kFp8Tilings{
    Tiling{Pass::forward,  128, 128, 2, 128, 4, 4, 2, kShared, kShared, 0, Turn::none},
    Tiling{Pass::forward,  192, 128, 2, 128, 3, 3, 2, kShared, kShared, 0, Turn::none},
};

// Score options need registers that these tilings' counterparts lack.
constexpr std::array kRoomyTilings{
    Tiling{Pass::forward,  64,  64,  2, 128, 4, 4, 2, kShared, kShared, 0, Turn::none},
    Tiling{Pass::forward,  128, 128, 2, 128, 2, 2, 2, kShared, kShared, 0, Turn::products},
    Tiling{Pass::dq,       64,  64,  2, 96,  4, 4, 2, kRegs,   kRegs,   2, Turn::none},
    Tiling{Pass::dq,       128, 128, 2, 64,  4, 4, 1, kShared, kRegs,   2, Turn::products},
    Tiling{Pass::dk_dv,    64,  64,  2, 80,  6, 6, 2, kShared, kShared, 2, Turn::none},
    Tiling{Pass::dk_dv,    128, 128, 2, 64,  4, 4, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dk_dv,    192, 128, 2, 32,  6, 6, 1, kShared, kShared, 1, Turn::products},
    Tiling{Pass::dv,       256, 256, 2, 64,  2, 2, 1, kShared, kShared, 2, Turn::products},
};

// A 16-bit bias without other options leaves more room than the last table assumes.
constexpr std::array kLeanBiasTilings{
    Tiling{Pass::forward,  128, 128, 2, 128, 2, 2, 2, kShared, kShared, 0, Turn::products},
    Tiling{Pass::dq,       128, 128, 2, 64,  3, 3, 1, kRegs,   kRegs,   2, Turn::products},
    Tiling{Pass::dk_dv,    128, 128, 2, 64,  3, 3, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dbias,    128, 128, 2, 128, 1, 1, 0, kShared, kShared, 2, Turn::none},
    Tiling{Pass::dbias,    256, 256, 2, 64,  1, 1, 0, kShared, kShared, 2, Turn::none},
};

// A bias also needs shared memory.
constexpr std::array kBiasTilings{
    Tiling{Pass::forward,  64,  64,  2, 128, 3, 3, 2, kShared, kShared, 0, Turn::none},
    Tiling{Pass::forward,  128, 128, 2, 80,  3, 3, 1, kRegs,   kShared, 0, Turn::products},
    Tiling{Pass::forward,  192, 128, 2, 80,  2, 2, 1, kShared, kShared, 0, Turn::products},
    Tiling{Pass::forward,  256, 256, 2, 48,  2, 2, 1, kShared, kShared, 0, Turn::products},
    Tiling{Pass::dq,       64,  64,  2, 64,  4, 4, 2, kRegs,   kRegs,   2, Turn::none},
    Tiling{Pass::dq,       128, 128, 2, 48,  4, 3, 1, kShared, kRegs,   2, Turn::products},
    Tiling{Pass::dq,       192, 128, 2, 48,  3, 2, 1, kShared, kRegs,   2, Turn::products},
    Tiling{Pass::dq,       256, 256, 2, 32,  2, 2, 1, kShared, kShared, 1, Turn::products},
    Tiling{Pass::dk_dv,    64,  64,  2, 80,  4, 4, 2, kShared, kShared, 2, Turn::none},
    Tiling{Pass::dk_dv,    128, 128, 2, 48,  4, 4, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dk_dv,    192, 128, 2, 32,  5, 5, 1, kShared, kShared, 1, Turn::products},
    Tiling{Pass::dk,       256, 256, 2, 32,  2, 2, 1, kShared, kShared, 1, Turn::products},
    Tiling{Pass::dv,       256, 256, 2, 48,  2, 2, 1, kShared, kShared, 2, Turn::products},
    Tiling{Pass::dbias,    64,  64,  2, 96,  3, 2, 0, kShared, kShared, 2, Turn::none},
    Tiling{Pass::dbias,    128, 128, 2, 96,  2, 1, 0, kShared, kShared, 2, Turn::none},
    Tiling{Pass::dbias,    192, 128, 2, 96,  1, 1, 0, kShared, kShared, 2, Turn::none},
    Tiling{Pass::dbias,    256, 256, 2, 32,  1, 1, 0, kShared, kShared, 2, Turn::none},
};
// clang-format on

/// Workspace sizes must not depend on the card, so the schedule assumes the largest Hopper.
constexpr i64 kMultiprocessors = 132;

/// The most rows of the other side that the mask lets a row see.
i64 mask_reach(const MaskRule& mask) {
  const i64 band = mask.left + 1 + (mask.causal ? 0 : mask.right);
  return mask.keep_first + (mask.chunk > 0 ? std::min(band, mask.chunk) : band);
}

/// `general`'s counterpart in `table`, or else itself.
Tiling replaced(const Tiling& general, std::span<const Tiling> table) {
  for (const Tiling& tiling : table) {
    if (tiling.pass == general.pass && tiling.dim == general.dim) return tiling;
  }
  return general;
}

/// All of `general` but the fused pass, after replacements.
std::vector<Tiling> unfused(std::span<const Tiling> general, std::span<const Tiling> replacements) {
  std::vector<Tiling> table;
  for (const Tiling& tiling : general) {
    if (tiling.pass != Pass::dq_dk_dv) table.push_back(replaced(tiling, replacements));
  }
  return table;
}

/// The smallest tiling of the pass that holds the head sizes.
std::optional<Tiling> find_tiling(Pass pass, const Call& call) {
  const bool narrow = !options_of(call).any() && mask_reach(call.mask) <= kNarrowReach;
  for (const Tiling& tiling : tilings_for(options_of(call))) {
    if (tiling.pass == pass && call.shape.dim <= tiling.dim && call.shape.dim_v <= tiling.dim_v) {
      return narrow ? replaced(tiling, kNarrowTilings) : tiling;
    }
  }
  return std::nullopt;
}

/// The more heads a tile folds, the fewer tokens it spans, and the closer it follows the mask's
/// edge.
int fold_log2(int heads) {
  return std::min(std::countr_zero(static_cast<unsigned>(heads)), hopper::kMaxFoldLog2);
}

Step query_step(Pass pass, const Call& call) {
  const int fold = call.bias.given ? 0 : fold_log2(call.shape.group());
  return {find_tiling(pass, call).value(), {1 << fold, fold}};
}

/// How many of the other side's `rows` a row can see, for a document of the mean length. The number
/// of segments is unknown to the host; they count as short.
i64 typical_reach(const Call& call, const Boundaries& other, i64 rows) {
  if (other.segment_ids.given || other.slots == 0) return 0;
  return std::min({i64{call.shape.batch} * other.rows / other.slots, mask_reach(call.mask), rows});
}

/// Fusing dq saves two products in seven, but zeroes, adds to and rounds an fp32 copy of dq.
std::optional<Tiling> fused_tiling(const Call& call) {
  const auto tiling = find_tiling(Pass::dq_dk_dv, call);
  if (call.deterministic || !tiling || tiling->dim != call.shape.dim) return std::nullopt;
  // That copy spans all of a stage's queries, however few keys it has.
  if (call.stage.given() && call.shape.k_rows < call.shape.q_rows / 4) return std::nullopt;
  // At head size 64 the second pass's exponentials cost as much as its products.
  const i64 break_even = tiling->dim == 64 ? 640 : 2048;
  return typical_reach(call, call.keys, call.shape.k_rows) > break_even ? tiling : std::nullopt;
}

/// An item that walks a whole group of heads owns its dk and dv. Groups are split where that would
/// leave too few items to balance, or make the fused pass stream more than L2 holds.
HeadGrouping key_heads(const Call& call, const Tiling& tiling) {
  constexpr i64 kFewestItems = 4 * kMultiprocessors;
  constexpr i64 kMostStreamedBytes = 32 << 20;
  const Shape& shape = call.shape;
  const i64 blocks = i64{shape.batch} * ceil_div(shape.k_rows, tiling.block_rows());
  const i64 bytes_per_head = tiling.pass == Pass::dq_dk_dv
                                 ? typical_reach(call, call.queries, shape.q_rows) * shape.dim * 8
                                 : 0;
  int heads = shape.group();
  while (!call.deterministic && heads > 1 &&
         (shape.group() % heads != 0 || blocks * (shape.heads / heads) < kFewestItems ||
          heads * bytes_per_head > kMostStreamedBytes)) {
    --heads;
  }
  // A bias, a slope or a stream of query words serves a whole tile, which must be of one head.
  return {heads, options_of(call).adds() || call.dropout.on() ? 0 : fold_log2(heads)};
}

}  // namespace

hopper::Options options_of(const Call& call) {
  const int bias_bytes = call.bias.float32 ? 4 : 2;
  return {call.scores.softcap > 0,          call.scores.has_alibi, call.dropout.on(),
          call.bias.given ? bias_bytes : 0, call.stage.given(),    call.fp8.on};
}

std::span<const Tiling> tilings_for(hopper::Options options) {
  static const std::vector<Tiling> roomy = unfused(kTilings, kRoomyTilings);
  static const std::vector<Tiling> lean = unfused(kBiasTilings, kLeanBiasTilings);
  static const std::vector<Tiling> fp8 = unfused(kTilings, kFp8Tilings);
  if (options.fp8 && !options.any()) return fp8;
  const bool others = options.softcap || options.alibi || options.dropout;
  if (options.bias_bytes == 2 && !others) return lean;
  if (options.bias_bytes > 0) return kBiasTilings;
  if (others) return roomy;
  return kTilings;
}

std::span<const Tiling> narrow_tilings() { return kNarrowTilings; }

Step forward_schedule(const Call& call) { return query_step(Pass::forward, call); }

Formats forward_formats(const Call& call) {
  const bool values = options_of(call).fp8_values(forward_schedule(call).tiling);
  return {Format::codes, Format::codes, values ? Format::transposed : Format::rounded};
}

Step bias_gradient_step(const Call& call) { return query_step(Pass::dbias, call); }

std::vector<Step> backward_schedule(const Call& call) {
  const auto key_step = [&](const Tiling& tiling) { return Step{tiling, key_heads(call, tiling)}; };
  if (const auto fused = fused_tiling(call)) return {key_step(*fused)};
  const Step queries = query_step(Pass::dq, call);
  if (const auto both = find_tiling(Pass::dk_dv, call)) return {queries, key_step(*both)};
  const Step dk = key_step(find_tiling(Pass::dk, call).value());
  return {queries, dk, {find_tiling(Pass::dv, call).value(), dk.heads}};
}

}  // namespace foveal::gpu
