#include "bindings/tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>

namespace nb = nanobind;

namespace foveal::bindings {
namespace {

/// DLPack's DLPackExchangeAPI, as far as it is used.
struct Exchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const Exchange* older;
  std::array<void*, 3> owning_functions;
  int (*view)(void* object, nb::dlpack::dltensor* result);
};

const Exchange& exchange_of(nb::handle tensor) {
  static const nb::handle name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(tensor.type(), name);
  const auto* exchange =
      static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange == nullptr) throw nb::python_error();
  while (exchange != nullptr && exchange->major_version != 1) exchange = exchange->older;
  if (exchange == nullptr || exchange->view == nullptr) {
    throw nb::type_error("expected a tensor with version 1 of DLPack's C exchange API");
  }
  return *exchange;
}

DType dtype_from(nb::dlpack::dtype dtype) {
  enum Code : std::uint8_t {
    kInt = 0,
    kFloat = 2,
    kBfloat = 4,
    kBool = 6,
    kE4m3fn = 10,
    kE8m0 = 14
  };
  const auto is = [&](Code code, std::uint8_t bits) {
    return dtype == nb::dlpack::dtype{code, bits, 1};
  };
  if (is(kBfloat, 16)) return DType::bfloat16;
  if (is(kFloat, 16)) return DType::float16;
  if (is(kFloat, 32)) return DType::float32;
  if (is(kFloat, 64)) return DType::float64;
  if (is(kInt, 32)) return DType::int32;
  if (is(kInt, 64)) return DType::int64;
  if (is(kE4m3fn, 8)) return DType::float8_e4m3fn;
  if (is(kBool, 8)) return DType::boolean;
  if (is(kE8m0, 8)) return DType::float8_e8m0fnu;
  throw nb::buffer_error("a tensor has a dtype that Foveal does not take");
}

Device device_from(nb::dlpack::device device) {
  if (device.device_type == nb::device::cpu::value) return {};
  if (device.device_type == nb::device::cuda::value) return {DeviceKind::cuda, device.device_id};
  if (device.device_type == nb::device::rocm::value) return {DeviceKind::rocm, device.device_id};
  throw nb::buffer_error("a tensor is on a device that Foveal does not run on");
}

Device device_from(int number) {
  if (number >= kFirstRocmDevice) return {DeviceKind::rocm, number - kFirstRocmDevice};
  return number < 0 ? Device{} : Device{DeviceKind::cuda, number};
}

Tensor viewed(nb::handle value) {
  nb::dlpack::dltensor view;
  if (exchange_of(value).view(value.ptr(), &view) != 0) {
    nb::python_error cause;
    nb::raise_from(cause, PyExc_BufferError, "a tensor has no strided memory on a known device");
  }
  Tensor tensor{.data = pointer_to(reinterpret_cast<std::uintptr_t>(view.data) + view.byte_offset),
                .dtype = dtype_from(view.dtype),
                .device = device_from(view.device),
                .rank = view.ndim};
  const int axes = std::min(tensor.rank, Tensor::kMaxRank);
  std::copy_n(view.shape, axes, tensor.shape.begin());
  std::copy_n(view.strides, axes, tensor.strides.begin());
  return tensor;
}

Tensor described(const nb::tuple& fields) {
  if (fields.size() != 5) {
    throw nb::type_error("expected a tuple (address, dtype, device, shape, strides)");
  }
  const auto shape = nb::cast<nb::tuple>(fields[3]);
  const auto strides = nb::cast<nb::tuple>(fields[4]);
  if (strides.size() != shape.size()) throw nb::type_error("expected one stride per axis");

  Tensor tensor{.data = pointer_to(nb::cast<std::uintptr_t>(fields[0])),
                .dtype = nb::cast<DType>(fields[1]),
                .device = device_from(nb::cast<int>(fields[2])),
                .rank = static_cast<int>(shape.size())};
  for (int axis = 0; axis < std::min(tensor.rank, Tensor::kMaxRank); ++axis) {
    tensor.shape[axis] = nb::cast<std::int64_t>(shape[axis]);
    tensor.strides[axis] = nb::cast<std::int64_t>(strides[axis]);
  }
  return tensor;
}

}  // namespace

Tensor tensor_from(nb::handle value) {
  if (value.is_none()) return {};
  return nb::isinstance<nb::tuple>(value) ? described(nb::borrow<nb::tuple>(value)) : viewed(value);
}

}  // namespace foveal::bindings
