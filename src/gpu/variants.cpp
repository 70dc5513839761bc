#include "gpu/variants.h"

#include <array>
#include <mutex>
#include <tuple>

#include "gpu/cache.h"
#include "gpu/tilings.h"

namespace foveal::gpu {
namespace {

using hopper::Options;
using hopper::Pass;
using hopper::Tiling;

struct PassCode {
  const char* name;
  const char* file;
  const char* kernel;
};

PassCode code_of(Pass pass) {
  constexpr std::array kNames{"forward", "dq", "dbias", "dk_dv", "dq_dk_dv", "dk", "dv"};
  const char* name = kNames.at(static_cast<std::size_t>(pass));
  if (pass == Pass::forward) return {name, "hopper/forward.cu", "foveal_forward"};
  if (pass == Pass::dq) return {name, "hopper/query_gradient.cu", "foveal_query_gradient"};
  if (pass == Pass::dbias) return {name, "hopper/bias_gradient.cu", "foveal_bias_gradient"};
  return {name, "hopper/key_gradient.cu", "foveal_key_gradient"};
}

Program program_of(const std::string& file) {
  return {"gpu/kernels/" + file,
          {"-arch=sm_90a", "-std=c++20", "-default-device", "--ptxas-options=-v"}};
}

Program program_of(const std::string& file, DType dtype) {
  Program program = program_of(file);
  program.options.push_back(std::string("-DFOVEAL_FLOAT16=") +
                            (dtype == DType::float16 ? "1" : "0"));
  return program;
}

auto fields_of(const Tiling& t) {
  return std::array{static_cast<int>(t.pass),
                    t.dim,
                    t.dim_v,
                    t.warpgroups,
                    t.tile_rows,
                    t.score_stages,
                    t.value_stages,
                    t.resident_stages,
                    static_cast<int>(t.score_operand_in_registers),
                    static_cast<int>(t.value_operand_in_registers),
                    t.early_groups,
                    static_cast<int>(t.turn)};
}

auto fields_of(Options options) {
  return std::array{static_cast<int>(options.softcap), static_cast<int>(options.alibi),
                    static_cast<int>(options.dropout), options.bias_bytes,
                    static_cast<int>(options.staged),  static_cast<int>(options.fp8)};
}

/// Initialisers that suit enumerations too.
std::string listed(const auto& fields) {
  std::string text;
  for (const int field : fields) text.append("Field{").append(std::to_string(field)).append("},");
  return text;
}

Program program_of(const Tiling& tiling, Options options, DType dtype) {
  Program program = program_of(code_of(tiling.pass).file, dtype);
  program.options.push_back("-DFOVEAL_TILING=" + listed(fields_of(tiling)));
  program.options.push_back("-DFOVEAL_OPTIONS=" + listed(fields_of(options)));
  return program;
}

std::string name_of(const Tiling& tiling, Options options, const std::string& dtype_suffix) {
  return std::string(code_of(tiling.pass).name) + "-" + std::to_string(tiling.dim) + "x" +
         std::to_string(tiling.dim_v) + dtype_suffix + (options.softcap ? "-softcap" : "") +
         (options.alibi ? "-alibi" : "") + (options.dropout ? "-dropout" : "") +
         (options.bias_bytes > 0 ? "-bias" : "") + (options.bias_bytes == 4 ? "32" : "") +
         (options.staged ? "-stage" : "") + (options.fp8 ? "-fp8" : "");
}

/// Where keys are resident, only global rows set a stage's code apart.
Options effective(Options options, const Tiling& tiling) {
  if (!tiling.queries_resident()) options.staged = options.maps_rows();
  return options;
}

/// Loads each key's value once. Threads that want other keys do not wait for it.
template <class Key, class Value>
class Loaded {
 public:
  template <class Load>
  const Value& get(const Key& key, Load load) {
    Entry& entry = find(key);
    const std::lock_guard lock(entry.mutex);
    if (!entry.ready) {
      entry.value = load();
      entry.ready = true;
    }
    return entry.value;
  }

 private:
  struct Entry {
    std::mutex mutex;
    bool ready = false;
    Value value{};
  };

  Entry& find(const Key& key) {
    const std::lock_guard lock(mutex_);
    return entries_[key];
  }

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
};

}  // namespace

const PlanKernels& plan_kernels(const Stream& stream) {
  static Loaded<int, PlanKernels> loaded;
  return loaded.get(stream.device(), [] {
    Module module = load_module(cached_binary(program_of("plan.cu")));
    return PlanKernels{find_function(module, "foveal_plan_documents", 0),
                       find_function(module, "foveal_plan_work", 0)};
  });
}

const RowwiseKernels& rowwise_kernels(const Stream& stream, DType dtype) {
  static Loaded<std::pair<int, DType>, RowwiseKernels> loaded;
  return loaded.get({stream.device(), dtype}, [&] {
    Module module = load_module(cached_binary(program_of("rowwise.cu", dtype)));
    return RowwiseKernels{find_function(module, "foveal_row_statistics", 0),
                          find_function(module, "foveal_round_dq", 0),
                          find_function(module, "foveal_round_dk_dv", 0),
                          find_function(module, "foveal_sink_gradient", 0)};
  });
}

const BiasRowKernels& bias_row_kernels(const Stream& stream, DType dtype) {
  static Loaded<std::pair<int, DType>, BiasRowKernels> loaded;
  return loaded.get({stream.device(), dtype}, [&] {
    Module module = load_module(cached_binary(program_of("bias_rows.cu", dtype)));
    return BiasRowKernels{find_function(module, "foveal_bias_spans", 0),
                          find_function(module, "foveal_bias_sums", 0)};
  });
}

const QuantizeKernels& quantize_kernels(const Stream& stream, DType dtype) {
  static Loaded<std::pair<int, DType>, QuantizeKernels> loaded;
  return loaded.get({stream.device(), dtype}, [&] {
    Module module = load_module(cached_binary(program_of("quantize.cu", dtype)));
    return QuantizeKernels{find_function(module, "foveal_mark_tokens", 0),
                           find_function(module, "foveal_find_largest", 0),
                           find_function(module, "foveal_round_operands", 0)};
  });
}

Function encode_kernel(const Stream& stream, DType dtype) {
  static Loaded<std::pair<int, DType>, Function> loaded;
  return loaded.get({stream.device(), dtype}, [&] {
    Module module = load_module(cached_binary(program_of("hopper/encode.cu", dtype)));
    return find_function(module, "foveal_encode_operands", 0);
  });
}

Function hopper_kernel(const Stream& stream, DType dtype, const Tiling& tiling, Options options) {
  options = effective(options, tiling);
  static Loaded<std::tuple<int, DType, decltype(fields_of(tiling)), decltype(fields_of(options))>,
                Function>
      loaded;
  return loaded.get({stream.device(), dtype, fields_of(tiling), fields_of(options)}, [&] {
    Module module = load_module(cached_binary(program_of(tiling, options, dtype)));
    return find_function(module, code_of(tiling.pass).kernel, hopper::kSharedBytes);
  });
}

std::map<std::string, Program> all_programs() {
  std::map<std::string, Program> programs{{"plan", program_of("plan.cu")}};
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    const std::string suffix = dtype == DType::float16 ? "-fp16" : "-bf16";
    programs["rowwise" + suffix] = program_of("rowwise.cu", dtype);
    programs["rows" + suffix + "-bias"] = program_of("bias_rows.cu", dtype);
    programs["quantize" + suffix + "-fp8"] = program_of("quantize.cu", dtype);
    programs["encode" + suffix + "-fp8"] = program_of("hopper/encode.cu", dtype);
    for (int bits = 0; bits < 3 * 32; ++bits) {
      const Options options{(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0,
                            bits / 32 * 2,   (bits & 8) != 0, (bits & 16) != 0};
      const auto add = [&](Tiling tiling, const char* ending) {
        if (options.fp8 && tiling.pass != Pass::forward) return;
        const Options own = effective(options, tiling);
        programs[name_of(tiling, own, suffix) + ending] = program_of(tiling, own, dtype);
      };
      for (const Tiling& tiling : tilings_for(options)) add(tiling, "");
      if (options.any()) continue;
      for (const Tiling& tiling : narrow_tilings()) add(tiling, "-narrow");
    }
  }
  return programs;
}

}  // namespace foveal::gpu
