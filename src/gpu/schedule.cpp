#include "gpu/schedule.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "gpu/hopper_tilings.h"
#include "gpu/portable_tilings.h"

namespace foveal::gpu {
namespace {

/// Workspace sizes depend only on the kind of card, so the schedule assumes a large one.
constexpr i64 kMultiprocessors = 132;

/// Without its grouping of heads.
std::optional<Step> find_step(Pass pass, const Call& call, const Target& target) {
  const auto step_of = [](const auto& tiling) {
    return tiling ? std::optional(Step{*tiling, {}}) : std::nullopt;
  };
  return target.hopper ? step_of(hopper::find_tiling(pass, call))
                       : step_of(portable::find_tiling(pass, call, target));
}

/// The more heads a tile folds, the fewer tokens it spans, and the closer it follows the mask's
/// edge.
int fold_log2(int heads) {
  return std::min(std::countr_zero(static_cast<unsigned>(heads)), kMaxFoldLog2);
}

/// How many of the other side's `rows` a row can see, for a document of the mean length. The number
/// of segments is unknown to the host; they count as short.
i64 typical_reach(const Call& call, const Boundaries& other, i64 rows) {
  if (other.segment_ids.given || other.slots == 0) return 0;
  return std::min({i64{call.shape.batch} * other.rows / other.slots, mask_reach(call.mask), rows});
}

/// Fusing dq saves two products in seven, but zeroes, adds to and rounds an fp32 copy of dq.
std::optional<Step> fused_step(const Call& call, const Target& target) {
  // Decoded operands give dq and dk different factors.
  if (call.deterministic || call.fp8.decoded) return std::nullopt;
  const auto step = find_step(Pass::dq_dk_dv, call, target);
  if (!step || (target.hopper && step->dim() != call.shape.dim)) return std::nullopt;
  // That copy spans all of a stage's queries, however few keys it has.
  if (call.stage.given() && call.shape.k_rows < call.shape.q_rows / 4) return std::nullopt;
  const i64 reach = typical_reach(call, call.keys, call.shape.k_rows);
  const auto pays = [&](const auto& tiling) { return reach > fusion_break_even(tiling); };
  return std::visit(pays, step->tiling) ? step : std::nullopt;
}

/// An item that walks a whole group of heads owns its dk and dv. Groups are split where that would
/// leave too few items to balance, or make the fused pass stream more than L2 holds.
HeadGrouping key_heads(const Call& call, const Target& target, const Step& step) {
  constexpr i64 kFewestItems = 4 * kMultiprocessors;
  constexpr i64 kMostStreamedBytes = 32 << 20;
  const Shape& shape = call.shape;
  const i64 blocks = i64{shape.batch} * ceil_div(shape.k_rows, step.block_rows());
  const i64 bytes_per_head =
      is_fused(step.pass()) ? typical_reach(call, call.queries, shape.q_rows) * shape.dim * 8 : 0;
  int heads = shape.group();
  while (!call.deterministic && heads > 1 &&
         (shape.group() % heads != 0 || blocks * (shape.heads / heads) < kFewestItems ||
          heads * bytes_per_head > kMostStreamedBytes)) {
    --heads;
  }
  // A bias, a slope, a scale or a stream of query words serves a whole tile, which must be of one
  // head.
  const bool folds = target.hopper && !options_of(call).reads_rows() && !call.fp8.decoded;
  return {heads, folds ? fold_log2(heads) : 0};
}

}  // namespace

Pass Step::pass() const {
  return std::visit([](const auto& own) { return own.pass; }, tiling);
}

int Step::dim() const {
  return std::visit([](const auto& own) { return own.dim; }, tiling);
}

int Step::block_rows() const {
  return std::visit([](const auto& own) { return own.block_rows(); }, tiling);
}

int Step::tile_rows() const {
  return std::visit([](const auto& own) { return own.tile_rows; }, tiling);
}

int Step::blocks() const {
  const auto* own = std::get_if<portable::Tiling>(&tiling);
  return own != nullptr ? own->blocks : 1;
}

bool Step::writes_statistics() const {
  const auto* own = std::get_if<hopper::Tiling>(&tiling);
  return own != nullptr && own->writes_statistics();
}

Options options_of(const Call& call) {
  const int bias_bytes = call.bias.float32 ? 4 : 2;
  return {call.scores.softcap > 0, call.scores.has_alibi,
          call.dropout.on(),       call.bias.given ? bias_bytes : 0,
          call.stage.given(),      call.fp8.on,
          call.fp8.decoded};
}

i64 mask_reach(const MaskRule& mask) {
  const i64 band = mask.left + 1 + (mask.causal ? 0 : mask.right);
  return mask.keep_first + (mask.chunk > 0 ? std::min(band, mask.chunk) : band);
}

Step query_step(Pass pass, const Call& call, const Target& target) {
  const int fold = call.bias.given ? 0 : fold_log2(call.shape.group());
  Step step = find_step(pass, call, target).value();
  step.heads = {1 << fold, fold};
  return step;
}

std::vector<Step> backward_schedule(const Call& call, const Target& target) {
  const auto step_of = [&](Pass pass) { return find_step(pass, call, target); };
  std::vector<Step> steps;
  if (const auto all = fused_step(call, target)) {
    steps = {*all};
  } else if (const auto both = step_of(Pass::dk_dv)) {
    steps = {query_step(Pass::dq, call, target), *both};
  } else {
    steps = {query_step(Pass::dq, call, target), step_of(Pass::dk).value(),
             step_of(Pass::dv).value()};
  }
  const HeadGrouping heads = key_heads(call, target, steps.back());
  for (Step& step : steps) {
    if (!queries_resident(step.pass())) step.heads = heads;
  }
  return steps;
}

}  // namespace foveal::gpu
