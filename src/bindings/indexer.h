// The arguments of api/indexer.h by name, for both nanobind and XLA.
#pragma once

#include "api/indexer.h"

namespace foveal::bindings {

/// `tensor(name)` gives a tensor, and `option(name, T{})` an optional T.
api::IndexerArguments indexer_arguments(const auto& tensor, const auto& option) {
  const auto integer = [&](const char* name) { return option(name, std::int64_t{}).value(); };
  return {.pass = static_cast<IndexerPass>(integer("step")),
          .q = tensor("q"),
          .k = tensor("k"),
          .ranges = tensor("ranges"),
          .per_head = tensor("per_head"),
          .indices = tensor("indices"),
          .per_entry = tensor("per_entry"),
          .dq = tensor("dq"),
          .dk = tensor("dk"),
          .dweights = tensor("dweights"),
          .count = integer("entries"),
          .key_block = integer("key_block"),
          .query_block = integer("query_block"),
          .scale = option("scale", double{}),
          .deterministic = option("deterministic", bool{}).value()};
}

}  // namespace foveal::bindings
