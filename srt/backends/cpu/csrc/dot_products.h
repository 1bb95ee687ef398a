// The multiplications that differ between instruction sets of one width. A source that includes this
// is built for each set, and the others once for each width.
#pragma once

#include "vec.h"

namespace alula {

inline IntVec add_halves(IntVec a, IntVec b) { return (IntVec)((ShortVec)a + (ShortVec)b); }

// The sum of each lane's halves.
inline IntVec join_halves(IntVec x) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  return (IntVec)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
  return (x << 16 >> 16) + (x >> 16);
#endif
}

// In each half, the dot product of its two bytes of `a` (0 to 128) and `b` (-127 to 127).
inline IntVec pair_products(IntVec a, IntVec b) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (IntVec)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  const auto x = (ShortVec)a, y = (ShortVec)b;
  return (IntVec)((x & 0xff) * (y << 8 >> 8) + (x >> 8 & 0xff) * (y >> 8));
#endif
}

// The same for signed bytes of `a`, whose signs x86 must move to `b`.
inline IntVec signed_pair_products(IntVec a, IntVec b) {
#if defined(__AVX512F__)
  const auto flipped = _mm512_mask_sub_epi8((__m512i)b, _mm512_movepi8_mask((__m512i)a), __m512i{}, (__m512i)b);
  return pair_products((IntVec)_mm512_abs_epi8((__m512i)a), (IntVec)flipped);
#elif defined(__AVX2__)
  return pair_products((IntVec)_mm256_abs_epi8((__m256i)a), (IntVec)_mm256_sign_epi8((__m256i)b, (__m256i)a));
#else
  const auto x = (ShortVec)a, y = (ShortVec)b;
  return (IntVec)((x << 8 >> 8) * (y << 8 >> 8) + (x >> 8) * (y >> 8));
#endif
}

// Adds to each lane the dot product of its four bytes. VNNI does it in one step, for `a` up to 255.
// So does Arm, for a signed `a`.
#if defined(__AVX512VNNI__)
constexpr bool kHasQuadProducts = true, kHasUnsignedProducts = true;
inline IntVec add_quad_products(IntVec sum, IntVec a, IntVec b) {
  return (IntVec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#elif defined(__AVXVNNI__)
constexpr bool kHasQuadProducts = true, kHasUnsignedProducts = true;
inline IntVec add_quad_products(IntVec sum, IntVec a, IntVec b) {
  return (IntVec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasQuadProducts = true, kHasUnsignedProducts = false;
inline IntVec add_quad_products(IntVec sum, IntVec a, IntVec b) { return vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b); }
#else
constexpr bool kHasQuadProducts = false, kHasUnsignedProducts = false;
inline IntVec add_quad_products(IntVec sum, IntVec a, IntVec b) { return sum + join_halves(pair_products(a, b)); }
#endif

// Has both sums finished here. GCC would take all of a tile's products first, and spill them.
inline void settle([[maybe_unused]] IntVec& a, [[maybe_unused]] IntVec& b) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(a), "+v"(b));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(a), "+w"(b));
#elif defined(__x86_64__)
  asm volatile("" : "+x"(a), "+x"(b));
#endif
}

// For a vector that is used twice. GCC would read it for each use, and a tile is short of loads.
inline BitVec load_once(const void* from) {
  auto words = load_as<BitVec>(from);
#if defined(__AVX512F__)
  asm("" : "+v"(words));
#endif
  return words;
}

// Some CPUs multiply two bfloat16 pairs a lane in the time of one float.
#if defined(__AVX512BF16__)
constexpr bool kHasPairProducts = true;
inline Vec round_to_pairs(Vec low, Vec high) { return (Vec)_mm512_cvtne2ps_pbh(high, low); }
inline Vec add_pair_products(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
constexpr bool kHasPairProducts = false;
Vec round_to_pairs(Vec low, Vec high);
Vec add_pair_products(Vec sum, Vec a, Vec b);
#endif

}  // namespace alula
