// How attention reads keys and values that lie in any slots: fetched ahead, and widened to float.
// With few queries, the instructions spent here decide whether it keeps up with memory.
#pragma once

#include <vector>

#include "kv_cache.h"
#include "prefetch.h"

namespace alula {

// Cache lines that a loop is to prefetch, one a step.
struct Stream {
  const uintptr_t* next;

  void fetch() { __builtin_prefetch((const void*)*next++, 0, 2); }  // into L2
};

// Fetches the keys or values that the next product will read, evenly over the work of this one. A
// core stalls at a dozen open requests, so with bursts, memory and arithmetic would take turns.
class Lookahead {
 public:
  static constexpr int kMaxSteps = 64;

  // Ends the streams that this thread has taken so far.
  template <class T>
  void start(HeadCache<T> cache, Indices slots, int64_t work) {
    const size_t bytes = cache.size * sizeof(T), scale_bytes = cache.size / kKvGroup * sizeof(Float16);
    thread_local std::vector<uintptr_t> memory;
    memory.resize(std::max(memory.size(), slots.size() * (bytes / kLine + scale_bytes / kLine + 4) + kInterleavedPages + kMaxSteps));
    uintptr_t* end = memory.data();
    const auto add = [&](const void* pool, size_t size, int64_t slot, size_t count) {
      const uintptr_t first = uintptr_t(pool) + slot * size, lines = (first % kLine + count * size + kLine - 1) / kLine;
      for (size_t i = 0; i < lines; i += 4) {  // up to three too many, which are overwritten
        const Addresses addresses = first + i * kLine + Addresses{0, kLine, 2 * kLine, 3 * kLine};
        std::memcpy(end + i, &addresses, sizeof addresses);
      }
      end += lines;
    };
    // Slots whose ends are in a row are taken to be so throughout. A miss costs only time.
    if (!slots.empty() && size_t(slots.back() - slots[0]) == slots.size() - 1) {
      if (cache.scales) add(cache.scales, scale_bytes, slots[0], slots.size());
      if (interleaves_pages()) end = add_interleaved(cache.data + slots[0] * cache.size, slots.size() * bytes, end);
      else add(cache.data, bytes, slots[0], slots.size());
    } else {
      for (size_t i = 0; i < slots.size(); ++i) {
        const bool has_scales_near_last = i && uint64_t(slots[i] - slots[i - 1]) * scale_bytes < kLine && i % 8;
        if (cache.scales && !has_scales_near_last) add(cache.scales, scale_bytes, slots[i], 1);
        add(cache.data, bytes, slots[i], 1);
      }
    }
    std::fill_n(end, kMaxSteps, uintptr_t(end));
    lines_ = memory.data(), at_ = 0, end_ = (end - lines_) << kFraction, pace_ = ceil_div(end_, std::max<int64_t>(work, 1));
  }

  // For a loop that does this much work. If that is worth fewer lines than it has steps, the next
  // stream repeats some.
  template <int Steps>
  Stream take(int64_t work) {
    static_assert(Steps <= kMaxSteps);
    const int64_t share = std::min(work * pace_, int64_t(Steps) << kFraction);
    return {lines_ + (std::exchange(at_, std::min(at_ + share, end_)) >> kFraction)};
  }

  void finish() {
    for (Stream rest{lines_ + (at_ >> kFraction)}; rest.next < lines_ + (end_ >> kFraction);) rest.fetch();
    at_ = end_;
  }

 private:
  using Addresses = uintptr_t __attribute__((vector_size(4 * sizeof(uintptr_t))));

  static uintptr_t* add_interleaved(const void* start, size_t bytes, uintptr_t* end) {
    const size_t part = ceil_div(bytes, kInterleavedPages * kLine) * kLine;
    for (size_t at = 0; at < part; at += kLine)
      for (int i = 0; i < kInterleavedPages; ++i) *end++ = uintptr_t(start) + i * part + at;
    return end;
  }

  static constexpr size_t kLine = 64;
  static constexpr int kFraction = 16;  // fixed-point bits of the numbers below
  const uintptr_t* lines_;
  int64_t at_, end_, pace_;  // the last is for a unit of work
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
