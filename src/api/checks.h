// Checks on single tensors, and the wording of their errors. A check that passes allocates nothing.
#pragma once

#include <cstdint>
#include <ostream>

#include "core/basics.h"
#include "core/refuse.h"
#include "core/view.h"
#include "foveal/attention.h"

namespace foveal {
std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, const Device& device);
}  // namespace foveal

namespace foveal::api {

/// In the order of DType.
inline constexpr std::array kDTypeNames{"float16",       "bfloat16", "float32",
                                        "float64",       "int32",    "int64",
                                        "float8_e4m3fn", "bool",     "float8_e8m0fnu"};

inline bool is_integer(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }

// The axes of q, k or v.
inline bool is_packed(const Tensor& operand) { return operand.rank == 3; }
inline i64 batch_of(const Tensor& operand) { return is_packed(operand) ? 1 : operand.shape[0]; }
inline i64 rows_of(const Tensor& operand) { return operand.shape[operand.rank - 3]; }
inline i64 heads_of(const Tensor& operand) { return operand.shape[operand.rank - 2]; }
inline i64 head_size_of(const Tensor& operand) { return operand.shape[operand.rank - 1]; }

/// v, or else the columns of k that stand for it.
inline Tensor values_of(const Problem& problem) {
  if (problem.v.given()) return problem.v;
  Tensor values = problem.k;
  values.shape[values.rank - 1] = problem.value_dim.value_or(head_size_of(problem.k));
  return values;
}

inline bool is_block_scale(const Tensor& scale) {
  return scale.given() && scale.dtype == DType::float8_e8m0fnu;
}

/// A shape, or strides. Axes past `rank` are zero.
struct Axes {
  int rank = 0;
  std::array<std::int64_t, Tensor::kMaxRank> values{};

  friend bool operator==(const Axes&, const Axes&) = default;
};

[[nodiscard]] Axes shape_of(const Tensor& tensor, int drop = 0);  ///< Less the last `drop` axes.
[[nodiscard]] bool is_empty(const Tensor& tensor);
[[nodiscard]] std::int64_t element_bytes(DType dtype);
[[nodiscard]] DType output_dtype(DType dtype_of_q);
[[nodiscard]] DType statistics_dtype(DType dtype);

std::ostream& operator<<(std::ostream& stream, const Axes& axes);

/// The tensor is given, with a rank that Tensor can hold and no negative size.
void check_given(const char* name, const Tensor& tensor);

void check_device(const char* name, const Tensor& tensor, const Device& device_of_q);

/// The tensor is given, with exactly this shape, dtype and device.
void check_matches(const char* name, const Tensor& tensor, const Axes& shape, DType dtype,
                   const Device& device_of_q);

/// A bias or a mask of booleans is on q's device, and broadcasts to the scores of q and k.
void check_per_pair(const char* name, const Tensor& values, const Tensor& q, const Tensor& k);

enum class Access : std::uint8_t { read, write };

/// The address and strides can be followed. This check and the next two pass a tensor not given.
void check_memory(const char* name, const Tensor& tensor, Access access);

/// check_memory() for a vector with one value per head, which must be contiguous.
void check_per_head(const char* name, const Tensor& tensor);

/// check_memory() for q, k, v, out or a gradient of those, which must be addressable().
void check_operand(const char* name, const Tensor& tensor, Access access);

void check_resources(const Resources& resources, std::size_t needed);

/// Strides that the caller's tensor leaves undefined (a packed call's batch axis, axes of size one,
/// every axis of an empty tensor) become those of a dense tensor, which any back end accepts.
[[nodiscard]] View view_of(const Tensor& tensor, bool packed);

}  // namespace foveal::api
