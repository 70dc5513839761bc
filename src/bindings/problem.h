// The names under which a Problem's fields cross from Python, through nanobind and XLA's FFI alike.
// Each table calls `field(name, member)` for its members. Python declares the same names in
// `Inputs` (torch/_operator/inputs.py) and `Options` (_arguments.py).
#pragma once

#include <string_view>

#include "core/refuse.h"
#include "foveal/attention.h"

namespace foveal::bindings {

inline constexpr auto kInputs = [](Problem& problem, auto&& field) {
  field("q", problem.q);
  field("k", problem.k);
  field("v", problem.v);
  field("sink", problem.sink);
  field("bias", problem.bias);
  field("cu_seqlens_q", problem.query_documents.cu_seqlens);
  field("cu_seqlens_k", problem.key_documents.cu_seqlens);
  field("seqlens_q", problem.query_documents.seqlens);
  field("seqlens_k", problem.key_documents.seqlens);
  field("segment_ids_q", problem.query_documents.segment_ids);
  field("segment_ids_k", problem.key_documents.segment_ids);
  field("alibi", problem.alibi);
  field("device_seed", problem.device_seed);
  field("q_scale", problem.q_scale);
  field("k_scale", problem.k_scale);
  field("v_scale", problem.v_scale);
  field("mask", problem.mask.booleans);
  field("mask_query", problem.mask.query_spans);
  field("mask_key", problem.mask.key_spans);
  field("select_indices", problem.select.indices);
};

inline constexpr auto kOptions = [](Problem& problem, auto&& field) {
  field("causal", problem.visibility.causal);
  field("window_left", problem.visibility.window_left);
  field("window_right", problem.visibility.window_right);
  field("chunk", problem.visibility.chunk);
  field("keep_first", problem.visibility.keep_first);
  field("align", problem.visibility.align);
  field("fp8", problem.fp8);
  field("scale", problem.scale);
  field("softcap", problem.softcap);
  field("dropout", problem.dropout);
  field("seed", problem.seed);
  field("batch_offset", problem.batch_offset);
  field("head_offset", problem.head_offset);
  field("backend", problem.backend);
  field("deterministic", problem.deterministic);
  field("raw_max_logit", problem.raw_max_logit);
  field("value_dim", problem.value_dim);
  field("invariant", problem.invariant);
  field("precise", problem.precise);
  field("key_block", problem.select.key_block);
  field("query_block", problem.select.query_block);
};

/// Sets an option from `get(T{})`, which returns its value as the type T that it crosses in: bool,
/// int64, double or string_view. An option that is None keeps its default, and never comes here.
template <class T>
void decode(T& option, auto&& get) {
  option = get(T{});
}

template <class T>
void decode(std::optional<T>& option, auto&& get) {
  option = get(T{});
}

void decode(std::uint64_t& option, auto&& get) {
  option = static_cast<std::uint64_t>(get(std::int64_t{}));
}

void decode(Align& option, auto&& get) {
  const std::string_view name = get(std::string_view{});
  if (name != "end" && name != "start") {
    refuse("align is \"", name, R"("; expected "end" or "start")");
  }
  option = name == "end" ? Align::end : Align::start;
}

inline Backend backend_named(std::string_view name) {
  if (name == "cpu") return Backend::cpu;
  if (name == "hopper") return Backend::hopper;
  if (name == "portable") return Backend::portable;
  refuse("backend is \"", name, R"("; expected None, "cpu", "hopper" or "portable")");
}

void decode(Backend& option, auto&& get) { option = backend_named(get(std::string_view{})); }

}  // namespace foveal::bindings
