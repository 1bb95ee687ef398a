// A tile of integer weights on Arm's matrix instruction, which multiplies eight columns of two rows
// by those of two outputs. Its sums are *squares*: {row 0 for both outputs, row 1 for both}.
#pragma once

#include "integer_format.h"

namespace alula {
namespace {

template <Format F>
struct I8mmTile : IntegerFormat<F> {
  using Base = IntegerFormat<F>;
  using Base::kPart, Base::kParts;
  using typename Base::Grid;

  static constexpr int kRows = 8, kSquares = kPanelWidth / 2;

  // A piece is eight inputs, or one factor twice. So two rows' pieces make an operand as they lie.
  using Piece = std::array<int32_t, 2>;
  enum { kScale = kPart / 8, kExcess, kStart, kTotal, kPartPieces };

  struct Span {
    static constexpr int kColumns = Base::kSpan, kPieceBytes = sizeof(Piece);
    Piece pieces[kParts * kPartPieces];

    static void round(const float* from, std::byte* to, int64_t stride) {
      typename Base::Span whole;
      Base::Span::round(from, (std::byte*)&whole, 0);
      const auto put = [&](Piece piece) { std::memcpy(to, &piece, sizeof piece), to += stride; };
      const auto twice = [](auto factor) { return Piece{std::bit_cast<int32_t>(factor), std::bit_cast<int32_t>(factor)}; };
      for (const auto& part : whole.parts) {
        for (int input = 0; input < kPart; input += 8) put(load_as<Piece>(part.values + input));
        put(twice(part.scale)), put(twice(part.excess)), put(twice(part.start)), put(twice(part.total));
      }
    }
  };

  // One piece of a pair of rows. The last of an odd number pairs with itself.
  template <int Rows>
  __attribute__((always_inline)) static IntVec load_pair(const Piece* x, int piece, int pair) {
    const int32_t* const first = x[piece * Rows + 2 * pair].data();
    return 2 * pair + 1 < Rows ? vld1q_s32(first) : vcombine_s32(vld1_s32(first), vld1_s32(first));
  }

  static Vec low_halves(Vec a, Vec b) { return (Vec)vzip1q_f64((float64x2_t)a, (float64x2_t)b); }
  static Vec high_halves(Vec a, Vec b) { return (Vec)vzip2q_f64((float64x2_t)a, (float64x2_t)b); }
  // From a factor for each output in half of a panel.
  static Vec for_square(Vec factors, int square) { return square % 2 ? high_halves(factors, factors) : low_halves(factors, factors); }

  template <int Rows>
  static void multiply(const std::byte* pieces, const uint8_t* panel, const QuantizedWeight& weight, Prefetch prefetch,
                       Vec (*results)[2]) {
    constexpr int kPairs = ceil_div(Rows, 2);
    const auto* x = (const Piece*)pieces;
    const bool lifts = Base::has_zeros(weight);
    Vec sums[kPairs][kSquares] = {};
    Base::for_each_part(panel, weight, prefetch, [&](const uint8_t* header, const uint8_t* multiples, const uint8_t* codes,
                                                     int) __attribute__((always_inline)) {
      IntVec products[kPairs][kSquares];
#pragma GCC unroll 16
      for (int i = 0; i < kPairs * kSquares; ++i) products[i / kSquares][i % kSquares] = load_pair<Rows>(x, kStart, i / kSquares);
#pragma GCC unroll 1
      for (int piece = 0; piece < kPart / 8; piece += 2, codes += Base::kPartBytes * 16 / kPart) {
        IntVec fields[4][2];
        Base::load_lines(codes, prefetch, fields);
#pragma GCC unroll 8
        for (int i = 0; i < 2 * kSquares; ++i) {
          const int later = i / kSquares, square = i % kSquares;
          const IntVec first = fields[2 * later][square / 2], second = fields[2 * later + 1][square / 2];
          const auto levels = (int8x16_t)(square % 2 ? vzip2q_s32(first, second) : vzip1q_s32(first, second));
#pragma GCC unroll 4
          for (int pair = 0; pair < kPairs; ++pair)
            products[pair][square] = vmmlaq_s32(products[pair][square], (int8x16_t)load_pair<Rows>(x, piece + later, pair), levels);
        }
      }

      Grid grids[2] = {Base::grid_of(header, multiples, 0), Base::grid_of(header, multiples, 1)};
#pragma GCC unroll 16
      for (int i = 0; i < kPairs * kSquares; ++i) {
        const int pair = i / kSquares, square = i % kSquares;
        const Vec scaled = fma((Vec)products[pair][square], (Vec)load_pair<Rows>(x, kScale, pair), (Vec)load_pair<Rows>(x, kExcess, pair));
        sums[pair][square] = fma(scaled, for_square(grids[square / 2].step, square), sums[pair][square]);
      }
      if (lifts) {
        if (!F.is_nested) grids[0].lift = Base::lift_of(header, 0), grids[1].lift = Base::lift_of(header, 1);
#pragma GCC unroll 16
        for (int i = 0; i < kPairs * kSquares; ++i) {
          const int pair = i / kSquares, square = i % kSquares;
          sums[pair][square] = fma(for_square(grids[square / 2].lift, square), (Vec)load_pair<Rows>(x, kTotal, pair), sums[pair][square]);
        }
      }
      x += kPartPieces * Rows;
    });
#pragma GCC unroll 16
    for (int i = 0; i < 2 * Rows; ++i) {
      const int row = i / 2, half = i % 2;
      const Vec left = sums[row / 2][2 * half], right = sums[row / 2][2 * half + 1];
      results[row][half] = row % 2 ? high_halves(left, right) : low_halves(left, right);
    }
  }
};

}  // namespace
}  // namespace alula
