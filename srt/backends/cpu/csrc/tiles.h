// The part of a quantized product that differs between formats.
#pragma once

#include "codes.h"
#include "panels.h"

namespace alula {

constexpr int kMaxTileRows = 16;

// A *span* is the columns whose inputs are rounded together, into one piece or several.
struct TileKernels {
  // Writes the pieces of spans `first` to `last`. A row's pieces start at `to`, `stride` bytes apart.
  using Round = void(const QuantizedWeight& weight, const float* row, int64_t first, int64_t last, std::byte* to, int64_t stride);
  // results[rows][kPanelWidth] = x * panel, with x laid out as [pieces, rows].
  using Multiply = void(const std::byte* x, const uint8_t* panel, const QuantizedWeight& weight, Prefetch prefetch, Vec (*results)[2]);

  int64_t span, span_pieces, piece_bytes, tile_rows;
  int64_t block_rows;  // activations that stay in L2
  Round* round;
  std::array<Multiply*, kMaxTileRows> multiply;  // for one row, two, and so on
};

// Null for a format that has none.
const TileKernels* integer_kernels(const Format& format);
const TileKernels* fp8_kernels(const Format& format);

// A Round. Span::round takes the inputs of a span's columns.
template <class Span>
void round_spans(const QuantizedWeight& weight, const float* row, int64_t first, int64_t last, std::byte* to, int64_t stride) {
  static_assert(Span::kPieceBytes % Product::kPieceUnit == 0 && sizeof(Span) % Span::kPieceBytes == 0);
  for (int64_t span = first; span < last; ++span) {
    const int64_t column = span * Span::kColumns;
    float gathered[Span::kColumns];
    const bool in_place = weight.order.empty() && column + Span::kColumns <= weight.inputs;
    if (!in_place) [[unlikely]]
      for (int i = 0; i < Span::kColumns; ++i) {
        const int64_t input = weight.input_of(column + i);
        gathered[i] = input < 0 ? 0 : row[input];
      }
    Span::round(in_place ? row + column : gathered, to + span * (sizeof(Span) / Span::kPieceBytes) * stride, stride);
  }
}

// From Tile::Span and Tile::multiply<Rows>.
template <class Tile>
constexpr TileKernels kKernelsOf = []<int... Less>(std::integer_sequence<int, Less...>) {
  using Span = typename Tile::Span;
  return TileKernels{Span::kColumns, sizeof(Span) / Span::kPieceBytes, Span::kPieceBytes, Tile::kRows,
                     Tile::kBlockRows / Tile::kRows * Tile::kRows, round_spans<Span>, {Tile::template multiply<Less + 1>...}};
}(std::make_integer_sequence<int, Tile::kRows>{});

}  // namespace alula
