// AMX, AVX-512's bfloat16 instructions and AVX-VNNI, as the pseudocode in Intel's manual has them.
// It is included ahead of the kernels. What would fault on a CPU ends the process here.
#pragma once
#define ALULA_AMX_H  // in place of that file

#include <immintrin.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace emulated {

inline void check(bool holds, const char* fault) {
  if (!holds) std::fprintf(stderr, "emulated fault: %s\n", fault), std::abort();
}

#if defined(__AVXVNNI__)
// In 16-bit halves, where neither a byte's product nor the sum of two can saturate.
inline __m256i dpbusd(__m256i sum, __m256i a, __m256i b) {
  const __m256i even = _mm256_madd_epi16(_mm256_and_si256(a, _mm256_set1_epi16(0xff)), _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8));
  const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
  return _mm256_add_epi32(sum, _mm256_add_epi32(even, odd));
}
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd
#endif

#if defined(__AVX512BF16__)
using Words = uint32_t __attribute__((vector_size(64)));

// Subnormal inputs and results are zeros, whatever MXCSR says.
inline __m512 flushed(__m512 x) { return (__m512)(((Words)x & 0x7f800000) ? (Words)x : (Words)x & 0x80000000); }
inline __m512 sum_of(__m512 a, __m512 b) { return flushed(flushed(a) + flushed(b)); }
inline __m512 fused(__m512 a, __m512 b, __m512 c) { return flushed(_mm512_fmadd_ps(flushed(a), flushed(b), flushed(c))); }
inline __m512 even_of(Words pairs) { return (__m512)(pairs << 16); }
inline __m512 odd_of(Words pairs) { return (__m512)(pairs & 0xffff0000); }

inline __m512bh cvtne2ps_pbh(__m512 high, __m512 low) {
  std::array<uint16_t, 32> halves;
  for (int i = 0; i < 32; ++i) {
    const float value = flushed(i < 16 ? low : high)[i % 16];
    const auto bits = std::bit_cast<uint32_t>(value);
    halves[i] = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return std::bit_cast<__m512bh>(halves);
}
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps_pbh

inline __m512 dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  return fused(even_of((Words)a), even_of((Words)b), fused(odd_of((Words)a), odd_of((Words)b), sum));
}
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#endif

}  // namespace emulated

#if defined(__AMX_TILE__)
namespace alula::amx {

using namespace emulated;

struct Tile {
  int rows, bytes;
  Words data[16];  // zero outside its shape
};

inline std::atomic<bool> is_permitted;
inline thread_local Tile tiles[8];

inline bool request() { return is_permitted = true; }
inline void release() { std::memset(tiles, 0, sizeof tiles); }

inline void load_config(const void* config) {
  const auto* const bytes = (const uint8_t*)config;
  release();
  check(bytes[0] == 1, "no such palette");
  for (int i = 1; i < 64; ++i) check(!bytes[i] || (16 <= i && i < 32) || (48 <= i && i < 56), "a reserved byte or the start row is set");
  for (int i = 0; i < 8; ++i) {
    tiles[i].rows = bytes[48 + i], tiles[i].bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
    check(tiles[i].rows <= 16 && tiles[i].bytes <= 64 && !tiles[i].rows == !tiles[i].bytes, "no tile has this shape");
  }
}

template <int Number>
Tile& used() {
  static_assert(0 <= Number && Number < 8);
  check(is_permitted, "the process has not asked for tiles");
  check(tiles[Number].rows, "this thread has not configured the tile");
  check(tiles[Number].bytes % 4 == 0, "a tile's rows are no whole words");
  return tiles[Number];
}

template <int Number>
void load(const void* from, int64_t stride) {
  Tile& tile = used<Number>();
  for (int row = 0; row < tile.rows; ++row) std::memcpy(&tile.data[row], (const char*)from + row * stride, tile.bytes);
}

template <int Number>
void store(void* to, int64_t stride) {
  const Tile& tile = used<Number>();
  for (int row = 0; row < tile.rows; ++row) std::memcpy((char*)to + row * stride, &tile.data[row], tile.bytes);
}

// TDPBF16PS
template <int C, int A, int B>
void add_pair_products() {
  static_assert(C != A && C != B && A != B);
  Tile &c = used<C>(), &a = used<A>(), &b = used<B>();
  check(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows, "the tiles' shapes do not fit");
  for (int m = 0; m < c.rows; ++m) {
    __m512 even{}, odd{};
    for (int k = 0; k < b.rows; ++k) {
      const Words pair = Words{} + a.data[m][k];
      even = fused(even_of(pair), even_of(b.data[k]), even);
      odd = fused(odd_of(pair), odd_of(b.data[k]), odd);
    }
    const __m512 row = sum_of((__m512)c.data[m], sum_of(even, odd));
    std::memcpy(&c.data[m], &row, c.bytes);
  }
}

}  // namespace alula::amx
#endif
