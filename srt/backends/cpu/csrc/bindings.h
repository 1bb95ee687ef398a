// What the bindings share. They check the types and shapes of tensors that arrive through DLPack,
// then run the kernel or record the call for replay. Nothing here links against PyTorch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <optional>
#include <vector>

#include "kernels.h"
#include "thread_pool.h"

namespace nb = nanobind;

namespace alula {

using Array = nb::ndarray<nb::device::cpu>;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

constexpr int64_t kAny = -1;

inline void check_shape(const Array& array, std::initializer_list<int64_t> shape, const char* name) {
  bool fits = array.ndim() == shape.size();
  for (int64_t axis = shape.size() - 1, stride = 1; fits && axis >= 0; --axis) {
    const int64_t size = array.shape(axis), expected = shape.begin()[axis];
    fits = (expected == kAny || expected == size) &&
           (size == 1 || array.size() == 0 || array.stride(axis) == stride);
    stride *= size;
  }
  if (fits) return;
  std::string wanted;
  for (const int64_t size : shape)
    wanted += (wanted.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  throw std::invalid_argument(std::string(name) + " must be contiguous, of shape [" + wanted + "]");
}

template <class T>
T* data_of(const Array& array, std::initializer_list<int64_t> shape, const char* name) {
  constexpr const char* kType = std::is_same_v<T, float> ? "float32" : std::is_same_v<T, uint8_t> ? "uint8" : "int64";
  if (array.dtype() != nb::dtype<T>()) throw std::invalid_argument(std::string(name) + " must be " + kType);
  check_shape(array, shape, name);
  return static_cast<T*>(array.data());
}

inline Matrix matrix(const Array& array, int64_t rows, int64_t columns, const char* name) {
  float* data = data_of<float>(array, {rows, columns}, name);
  return {data, int64_t(array.shape(0)), int64_t(array.shape(1))};
}

inline Indices indices(const Array& array, std::initializer_list<int64_t> shape, const char* name) {
  return {data_of<int64_t>(array, shape, name), array.size()};
}

inline Element element_of(const Array& array) {
  using Code = nb::dlpack::dtype_code;
  const auto type = array.dtype();
  if (type == nb::dtype<float>()) return Element::kFloat32;
  if (type.bits == 16 && Code(type.code) == Code::Bfloat) return Element::kBFloat16;
  if (type.bits == 16 && Code(type.code) == Code::Float) return Element::kFloat16;
  throw std::invalid_argument("weights and KV must be float32, bfloat16 or float16");
}

constexpr int64_t kMaxSize = INT32_MAX;  // of one axis; keeps products of sizes from overflowing

// Recorded calls. They hold bare pointers: whoever records keeps the tensors alive.
struct Tape {
  std::vector<std::function<void()>> calls;
  size_t last_product = 0;  // its place in `calls`

  // The next call will read these weights.
  void announce(std::span<const std::byte> weights) {
    calls.insert(calls.begin() + last_product, [=] { expect_weights(weights); });
    last_product = calls.size();
  }

  void replay() const {
    for (const auto& call : calls) call();
  }
};

struct Kernels {
  std::optional<Tape> recording;

  template <class Kernel, class... Arguments>
  void run(Kernel kernel, Arguments... arguments) {
    if (recording) return recording->calls.push_back([=] { kernel(arguments...); });
    nb::gil_scoped_release unlocked;
    kernel(arguments...);
  }

  void announce(const Array& panels) {
    if (recording) recording->announce({static_cast<const std::byte*>(panels.data()), panels.nbytes()});
  }
};

// Holds bare pointers: its owner keeps the panels alive.
struct ExpertTable {
  Experts products;

  void add(std::shared_ptr<const Product> product) {
    require(products.empty() || (product->outputs == products[0]->outputs && product->inputs == products[0]->inputs),
            "experts must have one shape");
    products.push_back(std::move(product));
  }
};

void bind(nb::module_& module);  // all of the kernels
void bind_drafting(nb::module_& module);
void bind_weights(nb::module_& module, nb::class_<Kernels>& kernels);

}  // namespace alula
