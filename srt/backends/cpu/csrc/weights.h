// Packed weights, and the products that read them.
#pragma once

#include <memory>
#include <vector>

#include "tensors.h"

namespace alula {

constexpr int kPanelWidth = 2 * kLanes;

constexpr int64_t panel_depth(int64_t inputs) { return round_up(inputs, 2); }

// A weight [outputs, inputs], stored as panels of kPanelWidth outputs, each [panel_depth, kPanelWidth].
struct PackedWeight {
  void* panels;
  Element element;
  int64_t outputs, inputs;
};

// Byte codes that keep within 64 of their middle are multiplied faster without VNNI.
extern const int kFastByteBits;
// Whether bfloat16 weights are packed, and their inputs rounded, in pairs.
extern const bool kPacksPairs;

enum class Levels { kEven, kIq4, kFp4, kFp8 };

// A layout of srt/weights/layouts.py. codes.h says how a panel holds it.
struct Format {
  int bits;  // may also be 7, which takes a byte
  int64_t group_size;
  bool has_zeros;  // or minimums, if it is nested
  Levels levels = Levels::kEven;
  bool is_nested = false;

  constexpr bool operator==(const Format&) const = default;
  constexpr bool has_minimums() const { return is_nested && has_zeros; }
  constexpr int code_bits() const { return bits == 7 ? 8 : bits; }
  constexpr int middle() const { return has_minimums() ? 0 : 1 << (code_bits() - 1); }  // the zero, where none is stored
  constexpr int64_t block_size() const { return is_nested ? 256 : group_size; }
  // FP4's scales are powers of two, and only their exponents are held.
  constexpr int64_t scale_bytes() const { return levels == Levels::kFp8 ? 4 : levels == Levels::kFp4 ? 1 : 2; }

  // These are for a whole panel. A strip is 32 columns.
  constexpr int64_t header_bytes() const { return kPanelWidth * scale_bytes() * (1 + has_zeros); }
  constexpr int64_t multiples_bytes() const { return kPanelWidth * 2 * is_nested; }
  constexpr int64_t strip_bytes() const { return multiples_bytes() + kPanelWidth * 4 * code_bits(); }
  constexpr int64_t block_bytes() const { return header_bytes() + block_size() / 32 * strip_bytes(); }
};

// A matrix that is to be quantized.
struct FloatMatrix {
  const void* values;  // [outputs, inputs]
  Element element;
  int64_t outputs, inputs;
  const float* importance;  // [inputs]
};

// The parts of a QuantizedMatrix (srt/weights/quantized.py), padded to whole blocks.
struct Codes {
  uint8_t* codes;
  void* scales;
  Float16* zeros;  // or minimums
  const uint8_t* multiples;
};

// A quantized weight [outputs, inputs], in panels.
struct QuantizedWeight {
  uint8_t* panels;
  Format format;
  int64_t outputs, inputs, blocks;
  Indices order;  // each column's input; empty if they are in order

  int64_t columns() const { return blocks * format.block_size(); }
  int64_t panel_bytes() const { return blocks * format.block_bytes(); }

  // -1 for a column that has none. So is any entry that would lead outside a row.
  int64_t input_of(int64_t column) const {
    const int64_t input = order.empty() ? column : size_t(column) < order.size() ? order[column] : -1;
    return 0 <= input && input < inputs ? input : -1;
  }
};

// One weight's product in single-threaded parts, for an op that shares out many small ones.
//
// A rounded row is a series of *pieces*. Rows are cut into as few tiles as can hold them, of nearly
// equal heights, and a tile is laid out as [pieces, its rows].
struct Product {
  static constexpr int kPieceUnit = kLanes > 4 ? 16 : 8;  // divides `piece_bytes`

  const std::byte* panels;
  int64_t outputs, inputs, panel_bytes, tile_rows, pieces, piece_bytes;

  virtual ~Product() = default;
  int64_t row_bytes() const { return pieces * piece_bytes; }
  const std::byte* panel(int64_t index) const { return panels + index * panel_bytes; }

  // Writes a row's pieces `stride` bytes apart.
  virtual void round(const float* row, std::byte* to, int64_t stride) const = 0;
  virtual bool rounds_like(const Product& other) const = 0;
  // Fills one panel's columns of `out`, and prefetches the weights at `next`.
  virtual void multiply(const std::byte* tiles, int64_t panel, const void* next, Matrix out) const = 0;
};

// One matrix of each expert, all of one shape.
using Experts = std::vector<std::shared_ptr<const Product>>;

void pack(const void* source, const PackedWeight& weight);
// Products fill the first `outputs` columns of `out`, whose rows may be longer.
void linear(Matrix x, const PackedWeight& weight, Matrix out);
void embed(Indices token_ids, const PackedWeight& weight, Matrix out);

void quantize(const FloatMatrix& source, Format format, const Codes& out);
bool has_kernel(const Format& format);
void pack_codes(const Codes& source, const QuantizedWeight& weight);
void quantized_linear(Matrix x, const QuantizedWeight& weight, Matrix out);
void quantized_embed(Indices token_ids, const QuantizedWeight& weight, Matrix out);

std::shared_ptr<const Product> product_of(const PackedWeight& weight);
std::shared_ptr<const Product> product_of(const QuantizedWeight& weight);
// Of matrices with the same inputs, one below the other.
std::shared_ptr<const Product> product_of(std::vector<std::shared_ptr<const Product>> runs);

}  // namespace alula
