// Keys and values, in floating point or in 8 bits (../../int8_kv.py).
#pragma once

#include "tensors.h"

namespace alula {

constexpr int kKvGroup = 32;  // 8-bit elements that share a scale

struct KvPool {
  void* data;       // [heads, slots, head_size]
  Float16* scales;  // [heads, slots, head_size / kKvGroup], or null in floating point
};

struct KvCache {
  KvPool keys, values;
  Element element;  // in floating point
  int64_t heads, slots, head_size;
};

// Stands in for a pointer to 8-bit elements, at the start of a vector.
struct ScaledBytes {
  int8_t* codes;  // from a group's start on, like the scales
  Float16* scales;
  size_t offset = 0;

  ScaledBytes operator+(size_t count) const { return {codes, scales, offset + count}; }
  int8_t* code() const { return codes + offset; }
  Float16* scale() const { return scales + offset / kKvGroup; }
};

inline Vec load(ScaledBytes from) { return load((const int8_t*)from.code()) * splat(*from.scale()); }

// One head's keys or values. T is int8_t in 8 bits.
template <class T>
struct HeadCache {
  T* data;
  Float16* scales;
  int64_t size;

  HeadCache(const KvCache& cache, KvPool pool, int64_t head)
      : data((T*)pool.data + head * cache.slots * cache.head_size),
        scales(pool.scales ? pool.scales + head * cache.slots * cache.head_size / kKvGroup : nullptr),
        size(cache.head_size) {}

  auto operator[](int64_t slot) const {
    if constexpr (std::is_same_v<T, int8_t>)
      return ScaledBytes{data + slot * size, scales + slot * (size_t(size) / kKvGroup)};
    else
      return data + slot * size;
  }

  // With each entry starting at this element. In 8 bits, if that is inside a group, reads must end with the group.
  HeadCache from(int64_t element) const {
    HeadCache rest = *this;
    rest.data += element;
    if (scales) rest.scales += element / kKvGroup;
    return rest;
  }
};

template <class T>
void store_head(T* to, const float* head, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) store(to + i, load(head + i));
}

inline void store_head(ScaledBytes to, const float* head, int64_t size) {
  const Vec limit = splat(127), rounder = splat(0x1.8p23f);  // adding it leaves an integer in the low bits
  for (int64_t first = 0; first < size; first += kKvGroup) {
    BitVec magnitudes{};  // compared as integers, so that a NaN wins
    for (int i = 0; i < kKvGroup; i += kLanes) magnitudes = max(magnitudes, (BitVec)load(head + first + i) & 0x7fffffff);
    Float16 rounded[kLanes];
    store(rounded, (Vec)fold(magnitudes, [](BitVec a, BitVec b) { return max(a, b); }) / limit);
    *(to + first).scale() = rounded[0];
    for (int i = 0; i < kKvGroup; i += kLanes) {
      const Vec levels = min(max(load(head + first + i) / load(rounded), -limit), limit);
      store_bytes((to + first + i).code(), (BitVec)(levels + rounder));
    }
  }
}

// Calls body.operator()<T>() with the T of the cache's HeadCache.
template <class Body>
void with_kv_type(const KvCache& cache, const Body& body) {
  if (cache.keys.scales) return body.template operator()<int8_t>();
  with_float_type(cache.element, body);
}

}  // namespace alula
