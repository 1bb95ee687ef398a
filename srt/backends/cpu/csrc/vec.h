// The thin vector type that every kernel is written over. It depends on the vectors' width
// alone, and dot_products.h has what differs between the instruction sets of one width.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace alula {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = uint32_t __attribute__((vector_size(4 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V>
inline V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Vec splat(float x) { return x - Vec{}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
inline BitVec max(BitVec a, BitVec b) { return a > b ? a : b; }

// a * b + c
inline Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Loads widen kLanes elements to float. Stores round to nearest, ties to even.

inline Vec load(const float* from) { return load_as<Vec>(from); }
inline void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

// Into L2. GCC drops a function that only prefetches as one with no effect, hence the asm.
inline void prefetch_bytes(const void* start, int64_t count) {
  for (int64_t line = 0; line < count; line += 64) __builtin_prefetch((const char*)start + line, 0, 2);
  asm volatile("");
}

// A store that passes the caches by, for what is not read soon. Other threads may read it only
// after `finish_streams`.
inline void stream(float* to, Vec x) {
  if (uintptr_t(to) % sizeof x) [[unlikely]] return store(to, x);
#if defined(__AVX512F__)
  _mm512_stream_ps(to, x);
#elif defined(__AVX2__)
  _mm256_stream_ps(to, x);
#else
  store(to, x);
#endif
}

inline void finish_streams() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

using HalfBitVec = uint16_t __attribute__((vector_size(2 * kLanes)));

inline BitVec widen(const void* halves) {
#if defined(__AVX512F__)
  return (BitVec)_mm512_maskz_cvtepu16_epi32(0xffff, load_as<__m256i>(halves));
#elif defined(__AVX2__)
  return (BitVec)_mm256_cvtepu16_epi32(load_as<__m128i>(halves));
#else
  return __builtin_convertvector(load_as<HalfBitVec>(halves), BitVec);
#endif
}

inline void narrow(void* halves, BitVec bits) {
  const auto narrowed = __builtin_convertvector(bits, HalfBitVec);
  std::memcpy(halves, &narrowed, sizeof narrowed);
}

inline Vec load(const BFloat16* from) { return (Vec)(widen(from) << 16); }

inline void store(BFloat16* to, Vec x) {
  const auto bits = (BitVec)x;
  narrow(to, x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : BitVec{} + 0x7fc0);
}

inline Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  const BitVec half = widen(from), shifted = (half & 0x7fff) << 13;
  const auto finite = (BitVec)((Vec)shifted * 0x1p112f);  // moves the exponent's bias
  return (Vec)(((half & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite) | (half >> 15 << 31));
#endif
}

inline void store(Float16* to, Vec x) {
#if defined(__AVX2__)
#if defined(__AVX512F__)
  const auto halves = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#else
  const auto halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#endif
  std::memcpy(to, &halves, sizeof halves);
#else
  const BitVec magnitude = (BitVec)x & 0x7fffffff;
  const BitVec normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Next to 0.5 a float's last bit is worth 2^-24, the spacing of subnormal halves.
  const BitVec subnormal = (BitVec)((Vec)magnitude + 0.5f) & 0x7ff;
  BitVec half = (Vec)magnitude < 0x1p-14f ? subnormal : normal;
  half = (Vec)magnitude < 0x1p16f ? half : BitVec{} + 0x7c00;
  narrow(to, (x == x ? half : BitVec{} + 0x7e00) | ((BitVec)x >> 31 << 15));
#endif
}

inline Vec load(const int8_t* from) {
#if defined(__AVX512F__)
  const auto wide = (IntVec)_mm512_maskz_cvtepi8_epi32(0xffff, load_as<__m128i>(from));
#elif defined(__AVX2__)
  const auto wide = (IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#elif defined(__aarch64__)
  const IntVec wide = vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load_as<uint32_t>(from)))));
#else
  using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
  const auto wide = __builtin_convertvector(load_as<SignedBytes>(from), IntVec);
#endif
  return __builtin_convertvector(wide, Vec);
}

inline Vec splat(Float16 x) {
  const HalfBitVec lanes = HalfBitVec{} + x.bits;
  return load((const Float16*)&lanes);
}

// The low byte of each lane.
inline void store_bytes(void* to, BitVec bits) {
  using ByteVec = uint8_t __attribute__((vector_size(kLanes)));
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would take the lanes one by one
  const __m256i low = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi32(0x0c080400));
  const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  const auto bytes = load_as<ByteVec>(&both);
#else
  const auto bytes = __builtin_convertvector(bits, ByteVec);
#endif
  std::memcpy(to, &bytes, sizeof bytes);
}

// A lane as four bytes, or as two 16-bit halves.
using ShortVec = int16_t __attribute__((vector_size(4 * kLanes)));

// kLanes bytes, one to a lane.
inline IntVec widen_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_maskz_cvtepu8_epi32(0xffff, load_as<__m128i>(from));
#elif defined(__AVX2__)
  return (IntVec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
#elif defined(__aarch64__)
  return (IntVec)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(load_as<uint32_t>(from)))));
#else
  return IntVec{from[0], from[1], from[2], from[3]};
#endif
}

// Two vectors of e4m3 numbers, divided by 256. Their bits are moved to where float16 has them.
inline std::pair<Vec, Vec> load_fp8(const uint8_t* from) {
#if defined(__AVX512F__)
  const auto wide = (ShortVec)_mm512_cvtepi8_epi16(load_as<__m256i>(from));
#elif defined(__AVX2__)
  const auto wide = (ShortVec)_mm256_cvtepi8_epi16(load_as<__m128i>(from));
#else
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  const auto wide = __builtin_convertvector(load_as<Bytes>(from), ShortVec);
#endif
  const ShortVec halves = wide * 128 & ~0x4000;
#if defined(__AVX512F__)  // GCC would go through memory
  const auto half = [&]<int At>() { return _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(15, (__m512i)halves, At)); };
  return {half.operator()<0>(), half.operator()<1>()};
#elif defined(__AVX2__)
  return {_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves)), _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1))};
#else
  const auto both = load_as<std::array<Float16, 2 * kLanes>>(&halves);
  return {load(&both[0]), load(&both[kLanes])};
#endif
}

// Each byte, which is below 16, becomes that entry of the table.
inline IntVec look_up(const std::array<uint8_t, 16>& table, IntVec bytes) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load_as<__m128i>(&table)), (__m512i)bytes);
#elif defined(__AVX2__)
  return (IntVec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(&table)), (__m256i)bytes);
#elif defined(__aarch64__)
  return (IntVec)vqtbl1q_u8(vld1q_u8(table.data()), (uint8x16_t)bytes);
#else
  auto entries = load_as<std::array<uint8_t, sizeof bytes>>(&bytes);
#pragma GCC unroll 1
  for (uint8_t& entry : entries) entry = table[entry];
  return load_as<IntVec>(&entries);
#endif
}

// For the end of a row: at most `count` elements are touched, and missing lanes hold `fill`.
inline Vec load_upto(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) [[likely]] return load(from);
  float lanes[kLanes];
  std::fill(std::copy_n(from, std::max<int64_t>(count, 0), lanes), lanes + kLanes, fill);
  return load(lanes);
}

inline void store_upto(float* to, int64_t count, Vec x) {
  if (count >= kLanes) [[likely]] return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  std::copy_n(lanes, std::max<int64_t>(count, 0), to);
}

// Lane i of the result is lane Source(i) of a and b, laid end to end.
template <auto Source, size_t... Lane>
inline Vec shuffle(Vec a, Vec b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Source(Lane)...});
#endif
}

template <int Half>
constexpr int zip(int lane) { return Half * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }

// {a[0], b[0], a[1], b[1], ...}, and the same from the middle on.
inline Vec zip_low(Vec a, Vec b) { return shuffle<zip<0>>(a, b, std::make_index_sequence<kLanes>{}); }
inline Vec zip_high(Vec a, Vec b) { return shuffle<zip<1>>(a, b, std::make_index_sequence<kLanes>{}); }

// Every lane gets all the lanes, combined by an operation whose order does not matter.
template <class Combine>
inline BitVec fold(BitVec x, const Combine& combine) {
#pragma GCC unroll 4
  for (int width = 1; width < kLanes; width *= 2)
    x = combine((BitVec)zip_low((Vec)x, (Vec)x), (BitVec)zip_high((Vec)x, (Vec)x));
  return x;
}

inline float reduce_sum(Vec x) {
  for (int width = 1; width < kLanes; width *= 2) x = zip_low(x, x) + zip_high(x, x);
  return x[0];
}

inline float reduce_max(Vec x) {
  for (int width = 1; width < kLanes; width *= 2) x = max(zip_low(x, x), zip_high(x, x));
  return x[0];
}

inline float max_of(const float* row, int64_t count) {
  Vec best = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += kLanes) best = max(best, load_upto(row + i, count - i, -INFINITY));
  return reduce_max(best);
}

// e^x for x <= 0, to about one part in 10^7. Zero below -60, which keeps slow subnormals out of
// the products that follow. NaN stays NaN.
inline Vec exp_nonpositive(Vec x) {
  const Vec rounder = splat(0x1.8p23f);  // adding it leaves an integer in the low bits
  const Vec shifted = fma(x, splat(1.44269504f), rounder), n = shifted - rounder;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Vec series = splat(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = fma(series, r, splat(term));
  return x < -60.f ? Vec{} : series * (Vec)(((BitVec)shifted + 127) << 23);
}

inline Vec sigmoid(Vec x) {
  const Vec small = exp_nonpositive(x < 0 ? x : -x);
  return (x < 0 ? small : splat(1)) / (1 + small);
}

inline Vec silu(Vec x) { return x * sigmoid(x); }

// The shuffles of a transposition, chosen to be one instruction each. The first two keep within
// groups of four lanes, and the last moves whole groups.
template <int Half>
constexpr int zip_lanes(int lane) { return lane / 4 * 4 + 2 * Half + lane % 4 / 2 + lane % 2 * kLanes; }
template <int Half>
constexpr int zip_pairs(int lane) { return lane / 4 * 4 + 2 * Half + lane % 2 + lane % 4 / 2 * kLanes; }
template <int Half>
constexpr int unzip_groups(int lane) { return lane / 4 * 8 + 4 * Half + lane % 4; }

template <int Distance, auto Low, auto High>
[[gnu::always_inline]] inline void exchange(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Distance) continue;
    const Vec a = rows[i], b = rows[i + Distance];
    rows[i] = shuffle<Low>(a, b, std::make_index_sequence<kLanes>{});
    rows[i + Distance] = shuffle<High>(a, b, std::make_index_sequence<kLanes>{});
  }
}

[[gnu::always_inline]] inline void transpose(Vec (&rows)[kLanes]) {
  exchange<1, zip_lanes<0>, zip_lanes<1>>(rows);
  exchange<2, zip_pairs<0>, zip_pairs<1>>(rows);
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) std::swap(rows[i + 1], rows[i + 2]);
  if constexpr (kLanes > 4) exchange<4, unzip_groups<0>, unzip_groups<1>>(rows);
  if constexpr (kLanes > 8) exchange<8, unzip_groups<0>, unzip_groups<1>>(rows);
}

// Calls body.operator()<count>(), for 1 <= count <= Most: register tiles need a constant size.
template <int Most, class Body>
inline void with_constant(int64_t count, const Body& body) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, body);
  body.template operator()<Most>();
}

}  // namespace alula
