// The matrix product for quantized weights: rounds the rows, and shares out tiles and panels.
#include "tiles.h"

namespace alula {
namespace {

const TileKernels* kernels_of(const Format& format) {
  return format.levels == Levels::kFp8 ? fp8_kernels(format) : integer_kernels(format);
}

struct QuantizedProduct final : Product {
  QuantizedWeight weight;
  const TileKernels& kernels;

  explicit QuantizedProduct(const QuantizedWeight& source) : weight(source), kernels(*kernels_of(source.format)) {
    panels = (const std::byte*)weight.panels, outputs = weight.outputs, inputs = weight.inputs;
    panel_bytes = weight.panel_bytes();
    tile_rows = kernels.tile_rows, pieces = spans() * kernels.span_pieces, piece_bytes = kernels.piece_bytes;
  }

  int64_t spans() const { return weight.columns() / kernels.span; }

  void round(const float* row, std::byte* to, int64_t stride) const override { kernels.round(weight, row, 0, spans(), to, stride); }

  bool rounds_like(const Product& other) const override {
    const auto* const same = dynamic_cast<const QuantizedProduct*>(&other);
    return same && same->kernels.round == kernels.round && same->pieces == pieces && same->weight.order.empty() &&
           weight.order.empty();
  }

  void multiply(const std::byte* rounded, int64_t index, const void* next, Matrix out) const override {
    const int64_t tiles = ceil_div(out.rows, tile_rows);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t start = out.rows * tile / tiles, rows = out.rows * (tile + 1) / tiles - start;
      const Prefetch prefetch(panel(index), panel_bytes, next, tile, tiles);
      for (int64_t row = 0; row < rows; ++row)
        for (int half = 0; half < 2; ++half) __builtin_prefetch(out[start + row] + index * kPanelWidth + half * kLanes, 1);
      Vec sums[kMaxTileRows][2];
      kernels.multiply[rows - 1](rounded + start * row_bytes(), (const uint8_t*)panel(index), weight, prefetch, sums);
      for (int64_t row = 0; row < rows; ++row)
        for (int half = 0; half < 2; ++half) {
          const int64_t column = index * kPanelWidth + half * kLanes;
          store_upto(out[start + row] + column, outputs - column, sums[row][half]);
        }
    }
  }
};

}  // namespace

bool has_kernel(const Format& format) { return kernels_of(format); }

void quantized_linear(Matrix x, const QuantizedWeight& weight, Matrix out) {
  const QuantizedProduct product(weight);
  const TileKernels& kernels = product.kernels;
  for_each_wave(x.rows, weight.outputs, kernels.tile_rows, kernels.block_rows, [&](const Wave& wave) {
    std::byte* const rounded = room_for_rows(wave.rows() * product.row_bytes());
    const auto tiles_from = [&](int64_t row) { return rounded + (row - wave.first_row()) * product.row_bytes(); };
    wave.for_each_tile(product.spans(), kernels.span, [&](int64_t start, int64_t rows, int64_t first, int64_t last) {
      for (int64_t row = 0; row < rows; ++row)
        kernels.round(weight, x[start + row], first, last, tiles_from(start) + row * kernels.piece_bytes, rows * kernels.piece_bytes);
    });
    wave.for_each_panel(product.panel_bytes, [&](int64_t start, int64_t rows, int64_t panel) {
      product.multiply(tiles_from(start), panel, product.panel(panel + 1), {out[start], rows, out.columns});
    });
  });
}

std::shared_ptr<const Product> product_of(const QuantizedWeight& weight) { return std::make_shared<QuantizedProduct>(weight); }

}  // namespace alula
