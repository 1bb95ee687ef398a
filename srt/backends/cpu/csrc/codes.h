// How a panel holds quantized weights.
//
// A panel is a series of blocks. A block holds the outputs' scales, then their zeros or minimums if
// there are any, then a *strip* for each 32 columns. If the format is nested, a strip starts with
// its two bytes of multiples, each for all outputs. Its codes follow.
//
// A product reads them as *fields*: vectors of bytes, in which a lane has four columns of one
// output. Two fields make a *line*, which is four columns of all outputs. Fields are stored bit by
// bit, so that eight of them fill `bits` vectors: each byte's place in a vector is a stream of its own.
//
// FP8 is multiplied as floats, so there a strip is plainly [columns, outputs].
#pragma once

#include "weights.h"

namespace alula {

constexpr int kStrip = 32;
constexpr uint32_t kEachByte = 0x01010101;

constexpr int level_of(Levels levels, int code) {
  constexpr int kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  constexpr int kFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return (levels == Levels::kIq4 ? kIq4 : kFp4)[code];
}

// Field `index`, given word(i): the i-th stored vector, or one lane of it.
template <class Word>
__attribute__((always_inline)) inline auto field_of(int bits, int index, const Word& word) {
  const int at = index * bits / 8, shift = index * bits % 8;
  const uint32_t all = ((1 << bits) - 1) * kEachByte, low = all & (0xff >> shift) * kEachByte;
  const auto first = word(at) >> shift & low;
  return low == all ? first : first | (word(at + 1) << (8 - shift) & (all ^ low));
}

}  // namespace alula
