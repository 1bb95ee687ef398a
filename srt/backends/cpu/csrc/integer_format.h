// The arithmetic of weights whose levels are integers, which all their tiles share.
//
// Activations are rounded to int8 with a scale for each span of 32 or 64 inputs, since a few huge
// ones would otherwise flatten the rest of their row. A span has one *part*, or two if groups are
// shorter. A part's sum is exact, and the parts are added in order. So a row has the same bits
// whichever instructions take the sums.
#pragma once

#include <numeric>

#include "dot_products.h"
#include "tiles.h"

namespace alula {
namespace {

constexpr int kInputLimit = 127;

// Adding a small integer to this float's bits adds it to its value. A part's sum starts from those
// bits, and so needs no conversion.
constexpr float kCarrier = 0x1.8p23f;

inline Vec to_floats(IntVec x) { return __builtin_convertvector(x, Vec); }

// Unless `F` is nested, it also stands for formats with longer groups, and with zeros.
template <Format F>
struct IntegerFormat {
  static constexpr int kBlockRows = 65;
  static constexpr int kPart = F.group_size, kSpan = std::max(kPart, kStrip), kParts = kSpan / kPart, kBits = F.code_bits();
  static constexpr int kScalesBytes = kPanelWidth * F.scale_bytes(), kPartBytes = kPanelWidth * kPart * kBits / 8;
  // A *cycle* is the fewest lines that fill whole vectors.
  static constexpr int kCycleLines = 4 / std::gcd(kBits, 4), kCycleBytes = kCycleLines * kBits * sizeof(IntVec) / 4;

  // Only VNNI takes bytes above 127. Without it, x86 adds pairs of byte products in 16 bits, which
  // those could overflow, and Arm multiplies signed bytes.
  static constexpr bool kIsSigned = !kHasUnsignedProducts && (F.bits == 8 || F.levels == Levels::kIq4);
  // What is added to a level, less its zero, to make the byte that is multiplied.
  static constexpr int kOffset = kIsSigned || F.has_minimums()  ? 0
                                 : F.levels == Levels::kEven ? 1 << (F.bits - 1)
                                 : F.levels == Levels::kFp4  ? 12
                                                             : 128;
  // The bytes of a panel's second half are so many times too large: high nibbles then need no shift.
  static constexpr int kHighFactor = kHasUnsignedProducts && kBits == 4 && kOffset == 0 ? 16 : 1;

  // One part of one row.
  struct Inputs {
    int8_t values[kPart];
    float scale;
    float excess;   // -kCarrier * scale, which is exact
    int32_t start;  // kCarrier's bits, less what the levels' offset will add
    float total;    // of the rounded inputs, for zeros and minimums
  };

  // One span of one row.
  struct Span {
    static constexpr int kColumns = kSpan, kPieceBytes = kParts * sizeof(Inputs);
    Inputs parts[kParts];

    static void round(const float* from, std::byte* to, int64_t) {
      BitVec magnitudes = (BitVec)splat(1e-30f);  // compared as integers, so that a NaN wins
      for (int i = 0; i < kSpan; i += kLanes) magnitudes = max(magnitudes, (BitVec)load(from + i) & 0x7fffffff);
      const float peak = ((Vec)fold(magnitudes, [](BitVec a, BitVec b) { return max(a, b); }))[0];
      const float step = std::bit_cast<float>(std::bit_cast<uint32_t>(peak / kInputLimit) & ~3u);
      const Vec rounder = splat(kCarrier), inverse = splat(1 / step);
      for (Inputs& part : ((Span*)to)->parts) {
        BitVec sums{};
        for (int i = 0; i < kPart; i += kLanes, from += kLanes) {
          const BitVec levels = (BitVec)fma(load(from), inverse, rounder) - (BitVec)rounder;
          store_bytes(part.values + i, levels);
          sums += levels;
        }
        const int16_t sum = fold(sums, [](BitVec a, BitVec b) { return a + b; })[0];
        part.scale = step, part.excess = -kCarrier * step, part.total = step * sum;
        part.start = std::bit_cast<int32_t>(kCarrier) - kOffset * sum;
      }
    }
  };

  // What a level is multiplied by, and what each input is, for half of a panel.
  struct Grid {
    Vec step, lift;
  };

  static bool has_zeros(const QuantizedWeight& weight) {
    return F.is_nested ? F.has_zeros : F.levels == Levels::kEven && weight.format.has_zeros;
  }

  static int64_t block_size(const QuantizedWeight& weight) { return F.is_nested ? F.block_size() : weight.format.group_size; }

  // The bytes that are multiplied.
  __attribute__((always_inline)) static IntVec load_field(const uint8_t* cycle, int index) {
    if (kHighFactor > 1 && index % 2) return (IntVec)(load_as<BitVec>(cycle) & 0xf0 * kEachByte);
#if defined(__aarch64__)
    if (kBits == 4 && F.levels == Levels::kEven && index % 2) return (IntVec)vshrq_n_u8(vld1q_u8(cycle), 4);
#endif
    const BitVec codes = field_of(kBits, index, [&](int at) { return load_once(cycle + at * sizeof(BitVec)); });
    if constexpr (F.levels == Levels::kEven) {
      return (IntVec)(kIsSigned ? codes ^ 0x80 * kEachByte : codes);
    } else {
      static constexpr auto kBytes = [] {
        std::array<uint8_t, 16> bytes;
        for (int code = 0; code < 16; ++code) bytes[code] = level_of(F.levels, code) + kOffset;
        return bytes;
      }();
      return look_up(kBytes, (IntVec)codes);
    }
  }

  // The lift is left out unless the format has minimums.
  __attribute__((always_inline)) static Grid grid_of(const uint8_t* header, const uint8_t* multiples, int half) {
    const auto* const scales = (const Float16*)header + half * kLanes;
    Vec scale = F.levels == Levels::kFp4 ? (Vec)(widen_bytes(header + half * kLanes) << 23) : load(scales);
    if (half && kHighFactor > 1) scale *= 1.f / kHighFactor;
    multiples += half * kLanes;
    if constexpr (!F.is_nested) return {scale, Vec{}};
    else if constexpr (!F.has_zeros) return {scale * load((const int8_t*)multiples), Vec{}};
    else {
      const IntVec first = widen_bytes(multiples);
      const IntVec m = kPart == 16 ? first & 15 : first, n = kPart == 16 ? first >> 4 : widen_bytes(multiples + kPanelWidth);
      return {scale * to_floats(m), -load(scales + kPanelWidth) * to_floats(n)};
    }
  }

  // The lift that zeros give, in a format that is not nested.
  __attribute__((always_inline)) static Vec lift_of(const uint8_t* header, int half) {
    const auto* const scales = (const Float16*)header + half * kLanes;
    return (float(F.middle()) - load(scales + kPanelWidth)) * load(scales);
  }

  // products: summed from the part's start
  __attribute__((always_inline)) static void add_part(Vec& sum, IntVec products, const Grid& grid, const Inputs& x) {
    sum = fma(fma((Vec)products, splat(x.scale), splat(x.excess)), grid.step, sum);
    if (F.has_minimums()) sum = fma(grid.lift, splat(x.total), sum);
  }

  // Calls body(header, multiples, codes, part) for each of a panel's parts, numbered within their span.
  template <class Body>
  __attribute__((always_inline)) static void for_each_part(const uint8_t* panel, const QuantizedWeight& weight,
                                                           Prefetch& prefetch, const Body& body) {
    const bool reads_zeros = has_zeros(weight);
    const int64_t block_spans = block_size(weight) / kSpan;
    for (int64_t blocks = weight.blocks; blocks > 0; --blocks) {
      const uint8_t* const header = panel;
      prefetch.pass<kScalesBytes>(panel);
      if (reads_zeros) prefetch.pass<kScalesBytes>(panel);
#pragma GCC unroll 1
      for (int64_t left = block_spans; left > 0; --left) {
        asm volatile("" : "+r"(panel), "+r"(left));  // GCC would work out each pointer from the loops' counts
        const uint8_t* multiples = panel;
        prefetch.pass<F.multiples_bytes()>(panel);
#pragma GCC unroll 1
        for (int part = 0; part < kParts; ++part, multiples += kPanelWidth) {
          if (kParts > 1) asm volatile("" : "+r"(part));  // GCC would overlap the two parts, and spill
          body(header, multiples, panel, part);
          panel += kPartBytes, prefetch.advance(kPartBytes);
        }
      }
    }
  }

  // Fetches ahead of the cycle that starts at a part's column `input`, and returns it.
  __attribute__((always_inline)) static const uint8_t* cycle_at(const uint8_t* codes, int input, const Prefetch& prefetch) {
    const int at = input / (4 * kCycleLines) * kCycleBytes;
    for (int line = ceil_div(at, 64); 64 * line < at + kCycleBytes; ++line) prefetch.fetch(codes, line);
    return codes + at;
  }

  // The fields of so many lines, from the start of a cycle on.
  template <class Field, int Lines>
  __attribute__((always_inline)) static void load_lines(const uint8_t* codes, const Prefetch& prefetch, Field (&fields)[Lines][2]) {
#pragma GCC unroll 16
    for (int first = 0; first < Lines; first += kCycleLines) {
      const uint8_t* const cycle = cycle_at(codes, 4 * first, prefetch);
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kCycleLines; ++i) fields[first + i / 2][i % 2] = (Field)load_field(cycle, i);
    }
  }
};

}  // namespace
}  // namespace alula
