// A tile of integer weights in vector registers: two sums for each row.
#pragma once

#include "integer_format.h"

namespace alula {
namespace {

template <Format F>
struct VectorTile : IntegerFormat<F> {
  using Base = IntegerFormat<F>;
  using Base::kPart, Base::kCycleLines;
  using typename Base::Grid, typename Base::Inputs, typename Base::Span;

  static constexpr int kUnrolledLines = kLanes > 4 ? 16 : 1;  // pays only where `settle` holds the order
  // Small products can be summed in 16 bits for a whole part, which saves a step without VNNI.
  static constexpr bool kSumsInHalves = !kHasQuadProducts && F.levels == Levels::kEven && F.bits <= 4;
  // With 32 registers, most of a tile's totals stay in them too. With 16, the sums and the operands must.
  static constexpr int kRows = kRegisters == 32 ? 8 : kHasQuadProducts || (kSumsInHalves && F.bits == 4) ? 6 : 5;

  static IntVec add_products(IntVec sum, IntVec levels, IntVec inputs) {
    if constexpr (kSumsInHalves) return add_halves(sum, pair_products(levels, inputs));
    if constexpr (Base::kIsSigned && !kHasQuadProducts) return sum + join_halves(signed_pair_products(levels, inputs));
    return add_quad_products(sum, levels, inputs);
  }

#if defined(__ARM_FEATURE_DOTPROD)
  // Arm multiplies by one lane of a register, so one load of a row serves four lines.
  template <int Rows>
  __attribute__((always_inline)) static void add_lines(IntVec (&products)[Rows][2], const uint8_t* codes, const Span* x, int part,
                                                       const Prefetch& prefetch) {
#pragma GCC unroll 1
    for (int input = 0; input < kPart; input += 16, codes += Base::kPartBytes * 16 / kPart) {
      int8x16_t fields[4][2];
      Base::load_lines(codes, prefetch, fields);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const int8x16_t inputs = vld1q_s8(x[row].parts[part].values + input);
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          IntVec& sum = products[row][half];
          sum = vdotq_laneq_s32(vdotq_laneq_s32(sum, fields[0][half], inputs, 0), fields[1][half], inputs, 1);
          sum = vdotq_laneq_s32(vdotq_laneq_s32(sum, fields[2][half], inputs, 2), fields[3][half], inputs, 3);
        }
      }
    }
  }
#else
  template <int Rows>
  __attribute__((always_inline)) static void add_lines(IntVec (&products)[Rows][2], const uint8_t* codes, const Span* x, int part,
                                                       const Prefetch& prefetch) {
#pragma GCC unroll kUnrolledLines
    for (int input = 0; input < kPart; input += 4 * kCycleLines) {
      const uint8_t* const cycle = Base::cycle_at(codes, input, prefetch);
#pragma GCC unroll 4
      for (int line = 0; line < kCycleLines; ++line) {
        const IntVec fields[2] = {Base::load_field(cycle, 2 * line), Base::load_field(cycle, 2 * line + 1)};
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          const IntVec inputs = IntVec{} + load_as<int32_t>(x[row].parts[part].values + input + 4 * line);
          auto& [low, high] = products[row];
          low = add_products(low, fields[0], inputs), high = add_products(high, fields[1], inputs);
          settle(low, high);
        }
      }
    }
  }
#endif

  template <int Rows>
  static void multiply(const std::byte* pieces, const uint8_t* panel, const QuantizedWeight& weight, Prefetch prefetch,
                       Vec (*results)[2]) {
    const auto* x = (const Span*)pieces;
    const bool adds_zeros = !F.is_nested && Base::has_zeros(weight);
    Vec sums[Rows][2];
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) sums[row][0] = sums[row][1] = Vec{};
    Base::for_each_part(panel, weight, prefetch, [&](const uint8_t* header, const uint8_t* multiples, const uint8_t* codes,
                                                     int part) __attribute__((always_inline)) {
      IntVec products[Rows][2];
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i)
        products[i / 2][i % 2] = IntVec{} + (kSumsInHalves ? 0 : x[i / 2].parts[part].start);
      add_lines(products, codes, x, part, prefetch);

      const Grid grids[2] = {Base::grid_of(header, multiples, 0), Base::grid_of(header, multiples, 1)};
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i) {
        const Inputs& inputs = x[i / 2].parts[part];
        const IntVec sum = products[i / 2][i % 2];
        Base::add_part(sums[i / 2][i % 2], kSumsInHalves ? join_halves(sum) + inputs.start : sum, grids[i % 2], inputs);
      }
      if (adds_zeros) {
        const Vec lifts[2] = {Base::lift_of(header, 0), Base::lift_of(header, 1)};
#pragma GCC unroll 32
        for (int i = 0; i < 2 * Rows; ++i)
          sums[i / 2][i % 2] = fma(lifts[i % 2], splat(x[i / 2].parts[0].total), sums[i / 2][i % 2]);
      }
      if (part == Base::kParts - 1) x += Rows;
    });
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) results[row][0] = sums[row][0], results[row][1] = sums[row][1];
  }
};

}  // namespace
}  // namespace alula
