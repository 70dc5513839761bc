#include "api/checks.h"

#include <algorithm>

#include "foveal/attention.h"

namespace foveal {
namespace {

std::int64_t gpu_alignment(DType dtype) { return dtype == DType::float8_e4m3fn ? 8 : 16; }

bool aligned(const void* data, std::int64_t bytes) {
  return reinterpret_cast<std::uintptr_t>(data) % static_cast<std::uintptr_t>(bytes) == 0;
}

api::Axes first_axes(int rank, const std::array<std::int64_t, Tensor::kMaxRank>& values) {
  api::Axes axes{std::clamp(rank, 0, Tensor::kMaxRank)};
  std::copy_n(values.begin(), axes.rank, axes.values.begin());
  return axes;
}

api::Axes strides_of(const Tensor& tensor) { return first_axes(tensor.rank, tensor.strides); }

}  // namespace

bool addressable(const Tensor& tensor) {
  if (tensor.device.kind == DeviceKind::cpu) return true;
  if (tensor.rank < 1 || tensor.rank > Tensor::kMaxRank) return false;

  const std::int64_t bytes = gpu_alignment(tensor.dtype);
  const std::int64_t unit = bytes / api::element_bytes(tensor.dtype);
  const int last = tensor.rank - 1;
  if (tensor.shape[last] % unit != 0) return false;
  if (api::is_empty(tensor)) return true;
  for (int axis = 0; axis < last; ++axis) {
    const std::int64_t stride = tensor.strides[axis];
    if (tensor.shape[axis] > 1 && (stride < 0 || stride % unit != 0)) return false;
  }
  return tensor.strides[last] == 1 && aligned(tensor.data, bytes);
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return index < api::kDTypeNames.size() ? stream << api::kDTypeNames[index] : stream << index;
}

std::ostream& operator<<(std::ostream& stream, const Device& device) {
  if (device.kind == DeviceKind::cpu) return stream << "cpu";
  return stream << (device.kind == DeviceKind::rocm ? "rocm:" : "cuda:") << device.index;
}

namespace api {

Axes shape_of(const Tensor& tensor, int drop) {
  return first_axes(tensor.rank - drop, tensor.shape);
}

bool is_empty(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return true;
  }
  return false;
}

std::int64_t element_bytes(DType dtype) {
  if (dtype == DType::float8_e4m3fn || dtype == DType::boolean || dtype == DType::float8_e8m0fnu)
    return 1;
  if (dtype == DType::float16 || dtype == DType::bfloat16) return 2;
  return dtype == DType::float32 || dtype == DType::int32 ? 4 : 8;
}

DType output_dtype(DType dtype_of_q) {
  return dtype_of_q == DType::float8_e4m3fn ? DType::bfloat16 : dtype_of_q;
}

DType statistics_dtype(DType dtype) {
  return dtype == DType::float64 ? DType::float64 : DType::float32;
}

std::ostream& operator<<(std::ostream& stream, const Axes& axes) {
  stream << '[';
  for (int axis = 0; axis < axes.rank; ++axis) {
    stream << (axis > 0 ? ", " : "") << axes.values[axis];
  }
  return stream << ']';
}

void check_given(const char* name, const Tensor& tensor) {
  if (!tensor.given()) refuse(name, " is missing; expected a tensor");
  if (tensor.rank > Tensor::kMaxRank) {
    refuse(name, " has ", tensor.rank, " axes; expected at most ", Tensor::kMaxRank);
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] < 0) {
      refuse(name, " has shape ", shape_of(tensor), "; expected no negative size");
    }
  }
}

void check_device(const char* name, const Tensor& tensor, const Device& device_of_q) {
  if (tensor.device != device_of_q) {
    refuse(name, " is on ", tensor.device, "; expected q's device, ", device_of_q);
  }
}

void check_matches(const char* name, const Tensor& tensor, const Axes& shape, DType dtype,
                   const Device& device_of_q) {
  check_given(name, tensor);
  if (shape_of(tensor) != shape) {
    refuse(name, " has shape ", shape_of(tensor), "; expected ", shape);
  }
  if (tensor.dtype != dtype) refuse(name, " has dtype ", tensor.dtype, "; expected ", dtype);
  check_device(name, tensor, device_of_q);
}

void check_per_pair(const char* name, const Tensor& values, const Tensor& q, const Tensor& k) {
  check_device(name, values, q.device);
  const Axes scores = is_packed(q) ? Axes{3, {heads_of(q), rows_of(q), rows_of(k)}}
                                   : Axes{4, {batch_of(q), heads_of(q), rows_of(q), rows_of(k)}};
  bool fits = values.rank <= scores.rank;
  for (int from_end = 1; fits && from_end <= values.rank; ++from_end) {
    const std::int64_t size = values.shape[values.rank - from_end];
    fits = size == 1 || size == scores.values[scores.rank - from_end];
  }
  if (!fits) {
    refuse(name, " has shape ", shape_of(values), "; expected one that broadcasts to ", scores,
           ": [", is_packed(q) ? "" : "batch, ", "heads, queries, keys]");
  }
}

void check_memory(const char* name, const Tensor& tensor, Access access) {
  if (!tensor.given() || is_empty(tensor)) return;
  if (tensor.data == nullptr) refuse(name, " has a null address; expected its data");
  if (!aligned(tensor.data, element_bytes(tensor.dtype))) {
    refuse(name, " has address ", tensor.data, "; expected a multiple of its element size");
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    if (tensor.strides[axis] < 0) {
      refuse(name, " has strides ", strides_of(tensor), "; expected no negative stride");
    }
    if (tensor.strides[axis] == 0 && access == Access::write) {
      refuse(name, " has strides ", strides_of(tensor), "; expected no zero stride in a result");
    }
  }
}

void check_per_head(const char* name, const Tensor& tensor) {
  check_memory(name, tensor, Access::read);
  if (tensor.given() && tensor.shape[0] > 1 && tensor.strides[0] != 1) {
    refuse(name, " has strides ", strides_of(tensor), "; expected a contiguous tensor");
  }
}

void check_operand(const char* name, const Tensor& tensor, Access access) {
  check_memory(name, tensor, access);
  if (tensor.given() && !addressable(tensor)) {
    refuse(name, " has shape ", shape_of(tensor), ", strides ", strides_of(tensor), " and address ",
           tensor.data, "; on a GPU, expected a contiguous last axis, and its length, the other ",
           "strides and the address to be multiples of ", gpu_alignment(tensor.dtype), " bytes");
  }
}

void check_resources(const Resources& resources, std::size_t needed) {
  constexpr std::uintptr_t kWorkspaceAlignment = 16;
  if (resources.workspace_bytes < needed) {
    refuse("workspace_bytes is ", resources.workspace_bytes, "; expected at least ", needed);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(resources.workspace);
  if (needed > 0 && (address == 0 || address % kWorkspaceAlignment != 0)) {
    refuse("workspace is ", resources.workspace, "; expected a non-null multiple of ",
           kWorkspaceAlignment);
  }
  if (resources.threads < 0) refuse("threads is ", resources.threads, "; expected 0 or more");
}

View view_of(const Tensor& tensor, bool packed) {
  if (!tensor.given()) return {};
  const bool empty = is_empty(tensor);
  std::array<i64, Tensor::kMaxRank> strides{};
  u64 dense = 1;
  for (int slot = Tensor::kMaxRank - 1; slot >= 0; --slot) {
    const int axis = packed ? slot - 1 : slot;
    const i64 size = axis >= 0 && axis < tensor.rank ? tensor.shape[axis] : 1;
    strides[slot] = size > 1 && !empty ? tensor.strides[axis] : static_cast<i64>(dense);
    dense *= static_cast<u64>(greater<i64>(size, 1));
  }
  return {tensor.data, strides[0], strides[1], strides[2], strides[3]};
}

}  // namespace api
}  // namespace foveal
