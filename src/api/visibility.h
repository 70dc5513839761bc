// The rules for what decides which keys a query sees: documents, Visibility, mask and selection.
#pragma once

#include "foveal/attention.h"

namespace foveal::api {

/// For a selection's `key_block` or `query_block`.
void check_block(const char* name, std::int64_t size);

/// The operands are valid. `all_queries` and `all_keys` have their shapes before any sharding.
void check_visibility(const Problem& problem, const Tensor& all_queries, const Tensor& all_keys);

}  // namespace foveal::api
