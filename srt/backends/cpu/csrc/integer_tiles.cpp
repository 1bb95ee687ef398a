// The formats whose levels are integers, and the tile that this instruction set has for them.
//
// AMX has none. Each part has its own scales, so its sums would have to leave the tile registers,
// which costs more than VNNI's products do.
#if defined(__ARM_FEATURE_MATMUL_INT8)
#include "i8mm_tile.h"
#define INTEGER_TILE I8mmTile
#else
#include "vector_tile.h"
#define INTEGER_TILE VectorTile
#endif

namespace alula {
namespace {

constexpr int kByteBits = kHasQuadProducts ? 8 : 7;

constexpr bool stands_for(const Format& own, const Format& other) {
  if (own.is_nested || own.levels != Levels::kEven) return other == own;
  return other == Format{own.bits, other.group_size, other.has_zeros} && other.group_size % own.group_size == 0;
}

template <Format... Formats>
const TileKernels* first_for(const Format& format) {
  const TileKernels* found = nullptr;
  (void)(... || (stands_for(Formats, format) && (found = &kKernelsOf<INTEGER_TILE<Formats>>)));
  return found;
}

constexpr Format even(int bits, int64_t span) { return {bits, span, false}; }
constexpr Format table(Levels levels) { return {4, 32, false, levels}; }
constexpr Format nested(int bits, int64_t group_size, bool has_minimums) { return {bits, group_size, has_minimums, Levels::kEven, true}; }

}  // namespace

const int kFastByteBits = kByteBits;

const TileKernels* integer_kernels(const Format& format) {
  constexpr int kLongestNibbleSpan = kHasQuadProducts ? 64 : 32;  // more would overflow 16 bits
  return first_for<even(4, kLongestNibbleSpan), even(4, 32), even(5, 32), even(kByteBits, 64), even(kByteBits, 32), even(8, 64),
                   even(8, 32), table(Levels::kIq4), table(Levels::kFp4), nested(2, 16, true), nested(3, 16, false),
                   nested(4, 32, true), nested(5, 32, true), nested(6, 16, false)>(format);
}

}  // namespace alula
