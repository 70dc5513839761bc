#include "gpu/schedule/family.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "gpu/jit/once.h"

namespace foveal::gpu {
namespace {

struct PassCode {
  const char* name;
  const char* file;
  const char* kernel;
};

/// In the order of Pass.
constexpr std::array<PassCode, 10> kPasses{
    {{"forward", "forward.cu", "foveal_forward"},
     {"dq", "query_gradient.cu", "foveal_query_gradient"},
     {"precise_dq", "query_gradient.cu", "foveal_query_gradient"},
     {"stored_dq", "stored_dq.cu", "foveal_stored_dq"},
     {"dbias", "bias_gradient.cu", "foveal_bias_gradient"},
     {"dk_dv", "key_gradient.cu", "foveal_key_gradient"},
     {"dq_dk_dv", "key_gradient.cu", "foveal_key_gradient"},
     {"dk", "key_gradient.cu", "foveal_key_gradient"},
     {"dv", "key_gradient.cu", "foveal_key_gradient"},
     {"sliding", "gradients.cu", "foveal_sliding_gradients"}}};

const PassCode& code_of(Pass pass) { return kPasses.at(static_cast<std::size_t>(pass)); }

}  // namespace

const char* Variant::kernel() const { return code_of(pass).kernel; }

void Variant::describe_program(const Target& target, DType dtype, const char* folder,
                               std::initializer_list<int> fields) {
  using std::to_string;
  options.raw = options.raw && pass == Pass::forward;
  program = {target,
             std::string(code_of(pass).name) + "-" + to_string(dim) + "x" + to_string(dim_v),
             std::string(folder) + code_of(pass).file};
  program.set_dtype(dtype);
  program.tiles = ", " + to_string(block_rows) + " resident " +
                  (queries_resident(pass) ? "queries" : "keys") + " by tiles of " +
                  to_string(tile_rows);
  // A Field converts to an enumeration too.
  std::string tiling = "-DFOVEAL_TILING=";
  for (const int field : fields) tiling.append("Field{").append(to_string(field)).append("},");
  std::string flags = "-DFOVEAL_OPTIONS=";
  for (const auto& [name, field] : kOptionFields) {
    if (!(options.*field)) continue;
    program.name.append("-").append(name);
    flags.append(".").append(name).append("=true,");
  }
  program.defines.insert(program.defines.end(), {tiling, flags});
}

const Variant* Platform::find(Pass pass, const Call& call) const {
  using Bytes = std::array<bool, kOptionFields.size()>;
  static Once<std::tuple<const Family*, Target, DType, Bytes>, Variants> tables;
  const Options options = options_of(call);
  const Variants& all = tables.get({&family, target, call.dtype, std::bit_cast<Bytes>(options)},
                                   [&] { return family.variants(target, options, call.dtype); });
  const auto holds = [&](const auto& variant) {
    return call.shape.dim <= variant->dim && call.shape.dim_v <= variant->dim_v;
  };
  const Variant* smallest = nullptr;
  const Variant* best = nullptr;
  for (const auto& variant : all) {
    if (pass == Pass::sliding && variant->pass != pass) continue;  // It has fewer head sizes.
    if (smallest == nullptr && holds(variant)) smallest = variant.get();
    if (smallest == nullptr || variant->pass != pass) continue;
    if (variant->dim == smallest->dim && variant->dim_v == smallest->dim_v &&
        variant->suits(call) && (best == nullptr || variant->time(call) < best->time(call))) {
      best = variant.get();
    }
  }
  return best;
}

Options options_of(const Call& call) {
  Options options{.softcap = call.scores.softcap > 0,
                  .alibi = call.scores.has_alibi,
                  .dropout = call.dropout.on(),
                  .bias = call.bias.given && !call.bias.float32,
                  .bias32 = call.bias.given && call.bias.float32,
                  .ring = call.ring_step.given(),
                  .fp8 = call.fp8.on && !call.fp8.blocks,
                  .decoded = call.fp8.decoded,
                  .mask = call.user_mask.given(),
                  .select = call.selection.given()};
  options.raw = call.scores.raw_max_logit && options.changes_logits();
  return options;
}

}  // namespace foveal::gpu
