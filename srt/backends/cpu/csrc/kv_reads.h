// How attention reads keys and values that lie in any slots: fetched ahead, and widened to float.
// With few queries, the instructions spent here decide whether it keeps up with memory.
#pragma once

#include "kv_cache.h"

namespace alula {

// Bytes that a loop is to prefetch, a step at a time.
struct Stream {
  uintptr_t next, stride;

  void fetch() { __builtin_prefetch((const void*)next, 0, 2), next += stride; }  // into L2
};

// Fetches the keys or values that the next product will read, evenly over the work of this one. A
// core stalls at a dozen open requests, so with bursts, memory and arithmetic would take turns.
class Lookahead {
 public:
  Lookahead() = default;

  template <class T>
  Lookahead(HeadCache<T> cache, Indices slots, int64_t work)
      : data_(uintptr_t(cache.data)), scales_(cache.scales), slot_bytes_(cache.size * sizeof(T)), slots_(slots),
        pace_(ceil_div(slots.size() * slot_bytes_ << kFraction, std::max<int64_t>(work, 1))) {}

  // The share of this much work, in `Fetches` steps. What does not lie in one piece is fetched here.
  template <int Fetches>
  Stream take(int64_t work) {
    const uintptr_t stride = std::min<uintptr_t>(((work * pace_ / Fetches) >> kFraction) + 1, 64);
    uintptr_t bytes = stride * Fetches;
    while (next_ + bytes > end_) [[unlikely]] {
      bytes -= end_ - next_;
      if (!finish_piece()) return none();
    }
    return {std::exchange(next_, next_ + bytes), bytes / Fetches + (bytes % Fetches > 0)};
  }

  Stream none() const { return {uintptr_t(this), 0}; }

  void finish() {
    while (finish_piece()) {}
  }

 private:
  // Returns whether there is another. Only a piece's ends are checked, since a miss costs only time.
  bool finish_piece() {
    prefetch_bytes((const void*)(next_ & -64), end_ - (next_ & -64));
    next_ = end_ = 0;
    if (slots_.empty()) return false;
    size_t count = slots_.size();
    const auto are_in_a_row = [&](size_t n) { return n <= slots_.size() && size_t(slots_[n - 1] - slots_[0]) == n - 1; };
    if (!are_in_a_row(count))
      for (count = 1; are_in_a_row(2 * count);) count *= 2;
    const size_t first = slots_[0] * slot_bytes_, bytes = count * slot_bytes_;
    next_ = data_ + first, end_ = next_ + bytes, slots_ = slots_.subspan(count);
    if (scales_) prefetch_bytes(scales_ + first / kKvGroup, bytes / kKvGroup * sizeof(Float16));
    return true;
  }

  static constexpr int kFraction = 16;  // fixed-point bits
  uintptr_t data_ = 0, next_ = 0, end_ = 0;
  const Float16* scales_ = nullptr;
  size_t slot_bytes_ = 0;
  Indices slots_;  // after the piece at hand
  uint64_t pace_ = 0;  // bytes for a unit of work
};

// Has a value computed anew from here on. GCC would keep all that follows from it, and spill that.
template <class T>
inline T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The elements of a key that are transposed at a time: a vector of words, as far as the head goes.
template <class T>
constexpr int kKeyRun = std::is_same_v<T, Float16> ? kLanes : sizeof(Vec) / sizeof(T);

// Calls use(i, column) for each i of a run in order, with element `first + i` of kLanes keys. Takes
// kLanes steps of the stream.
template <class T, class Use>
[[gnu::always_inline]] inline void read_key_run(HeadCache<T> keys, const int64_t* slots, int64_t first, Stream stream,
                                                const Use& use) {
  constexpr bool kInPairs = std::is_same_v<T, BFloat16>;
  const T* const start = opaque(keys.data + first);
  Vec square[kLanes];
  slots = opaque(slots);
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    const T* const key = start + slots[lane] * keys.size;
    square[lane] = kInPairs ? load_as<Vec>(key) : load(key);
  }
  transpose(square);
#pragma GCC unroll 16
  for (int word = 0; word < kLanes; ++word) {
    stream.fetch();
    if constexpr (kInPairs) {
      use(2 * word, (Vec)((BitVec)square[word] << 16));
      use(2 * word + 1, (Vec)((BitVec)square[word] & 0xffff0000));
    } else {
      use(word, square[word]);
    }
  }
}

template <class Use>
[[gnu::always_inline]] inline void read_key_run(HeadCache<int8_t> keys, const int64_t* slots, int64_t first, Stream stream,
                                                const Use& use) {
  constexpr int kGroups = ceil_div(sizeof(Vec), kKvGroup), kGroupWords = kLanes / kGroups;
  Vec square[kLanes];
  Float16 scales[kGroups][kLanes];
  const bool is_short = kGroups > 1 && keys.size - first < kKeyRun<int8_t>;
  const auto load_keys = [&](int groups, const auto& load_codes) {
    const int8_t* const codes = opaque(keys.data + first);
    const Float16* const first_scale = opaque(keys.scales + first / kKvGroup);
    const int64_t* const own = opaque(slots);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      const size_t start = own[lane] * keys.size;
      square[lane] = load_codes(codes + start);
      for (int group = 0; group < groups; ++group) scales[group][lane] = first_scale[start / kKvGroup + group];
    }
  };
  if (is_short) [[unlikely]] load_keys(1, [](const int8_t* codes) { return load_upto((const float*)codes, kGroupWords); });
  else load_keys(kGroups, [](const int8_t* codes) { return load_as<Vec>(codes); });
  transpose(square);
#pragma GCC unroll 2
  for (int group = 0; group < kGroups; ++group) {
    if (group && is_short) return;
    const Vec scale = load(opaque(scales[group])) * 0x1p-24f;  // each byte is read as a lane's top one
#pragma GCC unroll 32
    for (int i = 4 * group * kGroupWords; i < 4 * (group + 1) * kGroupWords; ++i) {
      if (i % 4 == 0) stream.fetch();
      const BitVec top = (BitVec)square[i / 4] << (24 - 8 * (i % 4));
      use(i, __builtin_convertvector((IntVec)(i % 4 ? top & 0xff000000 : top), Vec) * scale);
    }
  }
}

// Values are widened two vectors at a time. Bfloat16 gives its even and its odd elements, which
// takes no shuffle, and so sums of values keep that order until `in_order`.
template <class Pointer>
inline std::pair<Vec, Vec> read_values(Pointer from) {
  if constexpr (std::is_same_v<Pointer, BFloat16*>) {
    const auto pairs = load_as<BitVec>(from);
    return {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000)};
  } else {
    return {load(from), load(from + kLanes)};
  }
}

template <class T>
inline std::pair<Vec, Vec> in_order(Vec first, Vec second) {
  if constexpr (std::is_same_v<T, BFloat16>) return {zip_low(first, second), zip_high(first, second)};
  return {first, second};
}

}  // namespace alula
