// Attention's two products. Few queries use keys and values as they are widened. Many share a
// widened copy.
//
// A score is one chain of multiply-adds over a head's elements, and an output one over the keys,
// in order, whatever the tiling.
#pragma once

#include <tuple>

#include "kv_reads.h"

namespace alula {

constexpr int64_t kSegment = 256;  // keys in one product, at most
constexpr int kTileQueries = kRegisters * 3 / 16, kTileVectors = 4;
constexpr int kTileWidth = kTileVectors * kLanes;
constexpr int64_t kDepth = 64;  // rows of a widened copy, so that it stays in L1

// A query's scores or weights, with room for what `score` overwrites, or kSegment of its elements.
// One size for both spares a tile the registers for its rows' addresses.
constexpr int64_t kLineSize = kSegment + kTileWidth + 16;

struct Lines {
  float* data;
  float* operator[](int64_t row) const { return data + row * kLineSize; }
  Lines from(int64_t row, int64_t column) const { return {(*this)[row] + column}; }
};

struct Strided {
  float* data;
  int64_t stride;
  float* operator[](int64_t row) const { return data + row * stride; }
  Strided from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

// [head_size / kSegment, height] lines. The line after the last query may be read.
struct Queries {
  Lines lines;
  int64_t height;
  Lines from(int64_t query, size_t element) const { return lines.from(element / kSegment * height + query, element % kSegment); }
  Queries from(int64_t query) const { return {lines.from(query, 0), height}; }
};

// Work paces a Lookahead, and is counted in multiply-adds of vectors. Widening one takes this many.
constexpr int64_t kWideningWork = 3;

inline int64_t product_work(int64_t queries, int64_t keys, int64_t head_size) {
  return (queries + kWideningWork) * keys * head_size / kLanes;
}

struct Widened {
  static constexpr int64_t kWork = 0, kFetches = 1;  // for a vector, and for a row
  const Vec (*rows)[kTileVectors];
  std::pair<Vec, Vec> pair(size_t row, int v) const { return {rows[row][v], rows[row][v + 1]}; }
};

// kTileWidth elements of some values, read where they lie.
template <class T>
struct ValueColumns {
  static constexpr int64_t kWork = kWideningWork, kFetches = ceil_div(kTileWidth * sizeof(T), 64);
  HeadCache<T> values;  // from the first column on
  const int64_t* slots;
  std::pair<Vec, Vec> pair(size_t row, int v) const { return read_values(values[slots[row]] + v * kLanes); }
};

// c[Rows, kTileWidth] = or += a[Rows, depth] * b[depth, kTileWidth]
template <int Rows, class Right>
[[gnu::noinline]] void multiply_tile(Lines a, const Right b, int64_t depth, bool accumulate, Strided c, Lookahead& ahead) {
  constexpr int kRun = Right::kWork ? 16 : 32;  // steps that share a stream
  Vec sums[Rows][kTileVectors];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const float* const from = opaque(c[row]);
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) sums[row][v] = accumulate ? load(from + v * kLanes) : Vec{};
  }
  for (int64_t k = 0; k < depth;) {
    const int64_t end = std::min(k + kRun, depth);
    Stream stream = ahead.take<kRun * Right::kFetches>((end - k) * kTileVectors * (Rows + Right::kWork));
    do {
      for (int i = 0; i < Right::kFetches; ++i) stream.fetch();
#pragma GCC unroll 2
      for (int v = 0; v < kTileVectors; v += 2) {
        const auto [first, second] = b.pair(k, v);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) sums[row][v] = fma(splat(a[row][k]), first, sums[row][v]);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) sums[row][v + 1] = fma(splat(a[row][k]), second, sums[row][v + 1]);
      }
    } while (++k < end);
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    float* const to = opaque(c[row]);
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) store(to + v * kLanes, sums[row][v]);
  }
}

template <class Right>
void multiply(int64_t rows, Lines a, const Right& b, int64_t depth, bool accumulate, Strided c, Lookahead& ahead) {
  for (int64_t row = 0, height; row < rows; row += height) {
    const int64_t left = rows - row;  // the last two tiles share theirs, since a low one waits for its sums
    height = left <= kTileQueries ? left : std::min<int64_t>(kTileQueries, (left + 1) / 2);
    with_constant<kTileQueries>(height, [&]<int Rows>() {
      multiply_tile<Rows>(a.from(row, 0), b, depth, accumulate, c.from(row, 0), ahead);
    });
  }
}

// The slots of keys, kLanes at a time. The last one fills up its group.
class KeyGroups {
 public:
  explicit KeyGroups(Indices slots) : slots_(slots), whole_(slots.size() / kLanes * kLanes) {
    for (size_t lane = 0; whole_ < slots.size() && lane < kLanes; ++lane) last_[lane] = slots[std::min(whole_ + lane, slots.size() - 1)];
  }

  const int64_t* at(size_t first) const { return first < whole_ ? &slots_[first] : last_; }

 private:
  Indices slots_;
  size_t whole_;
  int64_t last_[kLanes];
};

// For Rows queries, or one fewer.
template <int Rows, class T>
[[gnu::noinline]] void score_few(int64_t count, Queries queries, HeadCache<T> keys, Indices slots, Lines scores, Lookahead& ahead) {
  const KeyGroups groups(slots);
  for (size_t first = 0; first < slots.size(); first += kLanes) {
    Vec sums[Rows] = {};
    for (int64_t start = 0; start < keys.size; start += kKeyRun<T>) {
      const Stream stream = ahead.take<kLanes>(kKeyRun<T> * (count + kWideningWork));
      const Lines run{opaque(queries.from(0, start).data)};
      read_key_run(keys, groups.at(first), start, stream, [&](int i, Vec column) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) sums[row] = fma(splat(run[row][i]), column, sums[row]);
      });
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row)
      if (row < Rows - 1 || row < count) store(scores[row] + first, sums[row]);
  }
}

template <class T>
void score_many(int64_t count, Queries queries, HeadCache<T> keys, Indices slots, Lines scores, Lookahead& ahead) {
  const KeyGroups groups(slots);
  Vec widened[kDepth][kTileVectors];
  for (size_t first = 0; first < slots.size(); first += kTileWidth)
    for (int64_t start = 0; start < keys.size; start += kDepth) {
      const int64_t depth = std::min(kDepth, keys.size - start);
      for (int v = 0; v < kTileVectors; ++v)
        for (int64_t at = 0; at < depth; at += kKeyRun<T>) {
          const auto keep = [&](int i, Vec column) { widened[at + i][v] = column; };
          if (const size_t group = first + v * kLanes; group < slots.size())
            read_key_run(keys, groups.at(group), start + at, ahead.take<kLanes>(kKeyRun<T> * kWideningWork), keep);
          else
            for (int i = 0; i < kKeyRun<T>; ++i) keep(i, Vec{});  // what the stack holds may be subnormal, and slow
        }
      multiply(count, queries.from(0, start), Widened{widened}, depth, start > 0, {scores.data + first, kLineSize}, ahead);
    }
}

// Their sums fit beside a square of keys. Each even number up to it is a kernel to compile.
template <class T>
constexpr int kFewQueries = sizeof(T) == 4 ? 2 : kRegisters < 32 ? 4 : sizeof(T) == 2 ? 12 : 6;

// scores[query][j] = queries[query] . keys[slots[j]], and rubbish in up to kTileWidth more.
template <class T>
void score(int64_t count, Queries queries, HeadCache<T> keys, Indices slots, Lines scores, Lookahead& ahead) {
  if (count > kFewQueries<T>) return score_many(count, queries, keys, slots, scores, ahead);
  if (count == 1) return score_few<1>(count, queries, keys, slots, scores, ahead);
  with_constant<kFewQueries<T> / 2>(ceil_div(count, 2), [&]<int Pairs>() {
    score_few<2 * Pairs>(count, queries, keys, slots, scores, ahead);
  });
}

// sums[query] += weights[query][j] * values[slots[j]], for each j in turn, in the order of `read_values`.
template <class T>
void gather(int64_t count, Lines weights, HeadCache<T> values, Indices slots, Strided sums, Lookahead& ahead) {
  constexpr int kMaxInPlace = (std::is_same_v<T, int8_t> ? 1 : 2) * kTileQueries;  // more repay a copy
  Vec widened[kDepth][kTileVectors];
  for (size_t first = 0; first < slots.size(); first += kDepth) {
    const size_t depth = std::min<size_t>(kDepth, slots.size() - first);
    for (int64_t start = 0; start < values.size; start += kTileWidth) {
      const ValueColumns<T> columns{values.from(start), &slots[first]};
      const int64_t width = std::min<int64_t>(kTileWidth, values.size - start);
      if (count <= kMaxInPlace && width == kTileWidth) {
        multiply(count, weights.from(0, first), columns, depth, true, sums.from(0, start), ahead);
        continue;
      }
      Stream stream = ahead.take<kDepth>(depth * kTileVectors * kWideningWork);
      for (size_t j = 0; j < depth; ++j) {
        stream.fetch();
#pragma GCC unroll 2
        for (int v = 0; v < kTileVectors; v += 2)
          std::tie(widened[j][v], widened[j][v + 1]) = v == 0 || width == kTileWidth ? columns.pair(j, v) : std::pair<Vec, Vec>{};
      }
      multiply(count, weights.from(0, first), Widened{widened}, depth, true, sums.from(0, start), ahead);
    }
  }
}

}  // namespace alula
