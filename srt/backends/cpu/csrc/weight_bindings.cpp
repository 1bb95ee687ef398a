// The bindings of the kernels that pack weights or read them.
#include <nanobind/stl/tuple.h>

#include <string_view>

#include "bindings.h"
#include "peaks.h"

namespace alula {
namespace {

void check_weight_size(int64_t outputs, int64_t inputs) {
  require(outputs > 0 && inputs > 0, "a weight cannot be empty");
  require(outputs <= kMaxSize && inputs <= kMaxSize, "the weight is too large");
}

std::vector<int64_t> panels_shape(int64_t outputs, int64_t inputs) {
  check_weight_size(outputs, inputs);
  return {ceil_div(outputs, kPanelWidth), panel_depth(inputs), kPanelWidth};
}

PackedWeight packed(const Array& panels, int64_t outputs, int64_t inputs) {
  const auto shape = panels_shape(outputs, inputs);
  check_shape(panels, {shape[0], shape[1], shape[2]}, "panels");
  return {panels.data(), element_of(panels), outputs, inputs};
}

constexpr std::array<std::string_view, 4> kLevelNames{"even", "iq4", "fp4", "fp8"};

// As in srt/weights/layouts.py.
using Layout = std::tuple<int, int64_t, bool, std::string, bool>;

Format format_of(const Layout& layout) {
  const auto& [bits, group_size, has_zeros, levels, is_nested] = layout;
  const size_t index = std::find(kLevelNames.begin(), kLevelNames.end(), levels) - kLevelNames.begin();
  const Format format{bits, group_size, has_zeros, Levels(index), is_nested};
  require(is_nested || (0 < group_size && group_size <= kMaxSize && group_size % 32 == 0),
          "the group size must be a multiple of 32");
  require(has_kernel(format), "no kernel takes this layout");
  return format;
}

std::vector<int64_t> quantized_shape(const Format& format, int64_t outputs, int64_t columns) {
  check_weight_size(outputs, columns);
  return {ceil_div(outputs, kPanelWidth), ceil_div(columns, format.block_size()), format.block_bytes()};
}

QuantizedWeight quantized(const Array& panels, int64_t outputs, int64_t inputs, const Layout& layout,
                          const std::optional<Array>& order) {
  const Format format = format_of(layout);
  check_weight_size(outputs, inputs);
  const Indices sources = order ? indices(*order, {kAny}, "order") : Indices{};
  require(!order || int64_t(sources.size()) >= inputs, "order must name every input");
  const auto shape = quantized_shape(format, outputs, order ? sources.size() : inputs);
  return {data_of<uint8_t>(panels, {shape[0], shape[1], shape[2]}, "panels"), format, outputs, inputs, shape[1], sources};
}

Codes codes_of(const Array& codes, const Array& scales, const std::optional<Array>& zeros,
               const std::optional<Array>& multiples, const Format& format, int64_t outputs, int64_t blocks) {
  const auto halves = [&](const Array& array, const char* name) {
    check_shape(array, {outputs, blocks}, name);
    require(element_of(array) == Element::kFloat16, "scales and zeros must be float16");
    return static_cast<Float16*>(array.data());
  };
  require(zeros.has_value() == format.has_zeros && multiples.has_value() == format.is_nested,
          "zeros and multiples must be given if the format has them, and only then");
  const bool is_fp8 = format.levels == Levels::kFp8;
  return {data_of<uint8_t>(codes, {outputs, blocks * format.block_size()}, "codes"),
          is_fp8 ? (void*)data_of<float>(scales, {outputs, blocks}, "scales") : halves(scales, "scales"),
          zeros ? halves(*zeros, "zeros") : nullptr,
          multiples ? data_of<uint8_t>(*multiples, {outputs, blocks, 16}, "multiples") : nullptr};
}

// Where a product goes: all of `out`, or its columns from `first` on.
Matrix run_of(const Array& out, int64_t rows, int64_t outputs, std::optional<int64_t> first) {
  const Matrix whole = matrix(out, rows, first ? kAny : outputs, "out");
  require(!first || (0 <= *first && *first <= whole.columns - outputs), "the run must lie inside out");
  return {whole.data + first.value_or(0), rows, whole.columns};
}

// Holds bare pointers: its owner keeps the panels alive.
struct BoundProduct {
  std::shared_ptr<const Product> product;
};

BoundProduct mixed(const std::vector<BoundProduct>& runs) {
  require(!runs.empty(), "a weight cannot be empty");
  std::vector<std::shared_ptr<const Product>> products;
  for (const auto& [product] : runs) {
    require(product->inputs == runs[0].product->inputs, "runs must have the same inputs");
    products.push_back(product);
  }
  return {product_of(std::move(products))};
}

// The rows that a tile takes: of bfloat16, of other floats, of 4 bits and of bytes.
std::vector<int64_t> tile_heights() {
  const auto floats = [](Element element) { return product_of(PackedWeight{nullptr, element, 1, 1})->tile_rows; };
  const auto integers = [](Format format) { return product_of(QuantizedWeight{nullptr, format, 1, 1, 1, {}})->tile_rows; };
  return {floats(Element::kBFloat16), floats(Element::kFloat32), integers({4, 32, false}), integers({kFastByteBits, 64, false})};
}

}  // namespace

void bind_weights(nb::module_& module, nb::class_<Kernels>& kernels) {
  module.attr("FAST_BYTE_BITS") = kFastByteBits;
  module.attr("PANEL_WIDTH") = kPanelWidth;
  module.attr("PACKS_PAIRS") = kPacksPairs;
  module.def("tile_heights", tile_heights);
  module.def("read_memory", [](Array bytes) { read_memory(data_of<uint8_t>(bytes, {kAny}, "bytes"), bytes.size()); });
  module.def("multiply_bytes", multiply_bytes);
  module.def("multiply_bfloat16", multiply_bfloat16);
  module.def("panels_shape", panels_shape);
  module.def("quantized_shape", [](const Layout& layout, int64_t outputs, int64_t columns) {
    return quantized_shape(format_of(layout), outputs, columns);
  });
  nb::class_<BoundProduct>(module, "Product")
      .def_static("mixed", mixed)
      .def_static("plain", [](Array panels, int64_t outputs, int64_t inputs) {
        return BoundProduct{product_of(packed(panels, outputs, inputs))};
      })
      .def_static("quantized", [](Array panels, int64_t outputs, int64_t inputs, const Layout& layout, std::optional<Array> order) {
        return BoundProduct{product_of(quantized(panels, outputs, inputs, layout, order))};
      });
  nb::class_<ExpertTable>(module, "ExpertTable")
      .def(nb::init<>())
      .def("add", [](ExpertTable& self, const BoundProduct& bound) { self.add(bound.product); });

  kernels.def("pack", [](Kernels& self, Array source, Array panels) {
    check_shape(source, {kAny, kAny}, "source");
    const PackedWeight weight = packed(panels, source.shape(0), source.shape(1));
    require(element_of(source) == weight.element, "source and panels must have one type");
    self.run(pack, source.data(), weight);
  });

  kernels.def("linear", [](Kernels& self, Array x, Array panels, int64_t outputs, int64_t inputs,
                           std::optional<int64_t> first, Array out) {
    const PackedWeight weight = packed(panels, outputs, inputs);
    const Matrix from = matrix(x, kAny, inputs, "x");
    self.announce(panels);
    self.run(linear, from, weight, run_of(out, from.rows, outputs, first));
  });

  kernels.def("embed", [](Kernels& self, Array token_ids, Array panels, int64_t outputs, int64_t inputs, Array out) {
    const PackedWeight weight = packed(panels, outputs, inputs);
    const Indices ids = indices(token_ids, {kAny}, "token_ids");
    self.run(embed, ids, weight, matrix(out, ids.size(), inputs, "out"));
  });

  kernels.def("quantize", [](Kernels& self, Array source, Array importance, const Layout& layout, Array codes,
                             Array scales, std::optional<Array> zeros) {
    check_shape(source, {kAny, kAny}, "source");
    const Format format = format_of(layout);
    const bool is_even = format.levels == Levels::kEven && !format.is_nested;
    require(is_even && format.group_size <= 64 && (format.bits == 4 || (format.bits > 6 && !format.has_zeros)),
            "there is no quantizer for this format");
    const int64_t outputs = source.shape(0), inputs = source.shape(1), groups = quantized_shape(format, outputs, inputs)[1];
    const FloatMatrix from{source.data(), element_of(source), outputs, inputs,
                           data_of<float>(importance, {inputs}, "importance")};
    self.run(quantize, from, format, codes_of(codes, scales, zeros, std::nullopt, format, outputs, groups));
  });

  kernels.def("pack_codes", [](Kernels& self, const Layout& layout, Array codes, Array scales, std::optional<Array> zeros,
                               std::optional<Array> multiples, Array panels) {
    check_shape(codes, {kAny, kAny}, "codes");
    const QuantizedWeight weight = quantized(panels, codes.shape(0), codes.shape(1), layout, std::nullopt);
    self.run(pack_codes, codes_of(codes, scales, zeros, multiples, weight.format, weight.outputs, weight.blocks), weight);
  });

  kernels.def("quantized_linear", [](Kernels& self, Array x, Array panels, int64_t outputs, int64_t inputs,
                                     const Layout& layout, std::optional<Array> order, std::optional<int64_t> first,
                                     Array out) {
    const QuantizedWeight weight = quantized(panels, outputs, inputs, layout, order);
    const Matrix from = matrix(x, kAny, inputs, "x");
    self.announce(panels);
    self.run(quantized_linear, from, weight, run_of(out, from.rows, outputs, first));
  });

  kernels.def("quantized_embed", [](Kernels& self, Array token_ids, Array panels, int64_t outputs, int64_t inputs,
                                    const Layout& layout, std::optional<Array> order, Array out) {
    const QuantizedWeight weight = quantized(panels, outputs, inputs, layout, order);
    const Indices ids = indices(token_ids, {kAny}, "token_ids");
    self.run(quantized_embed, ids, weight, matrix(out, ids.size(), inputs, "out"));
  });
}

}  // namespace alula
