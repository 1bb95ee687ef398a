// The quantizers of ../../quantizers.py. Each lane of a vector searches for one group's grid.
#include "kernels.h"
#include "thread_pool.h"

namespace alula {
namespace {

constexpr int kStretches = 8;  // on each side of the plain grid
constexpr float kStretchStep = 1.f / 8, kMinImportance = 0.4f, kMinSpread = 0.1f, kTiny = 1e-30f;
constexpr int64_t kTaskBatches = 64;

struct Grid {
  Vec scale, zero;
};

inline Vec nearest(Vec x, float low, float high) {
  const Vec rounder = splat(0x1.8p23f);
  return min(max(x, splat(low)), splat(high)) + rounder - rounder;
}

inline Vec magnitude(Vec x) { return max(x, -x); }

template <int Size>
Vec extreme_of(const Vec (&weights)[Size]) {
  Vec extreme{};
  for (const Vec weight : weights) extreme = magnitude(weight) > magnitude(extreme) ? weight : extreme;
  return extreme;
}

// From each input's importance to each weight's.
template <int Size>
void rate_importance(const Vec (&weights)[Size], Vec extreme, Vec (&importance)[Size]) {
  const Vec inverse = 1 / max(magnitude(extreme), splat(kTiny));
  for (int i = 0; i < Size; ++i) importance[i] *= magnitude(weights[i]) * inverse + kMinImportance;
}

template <int Size>
Grid cover_peak(const Vec (&weights)[Size], int limit) {
  const Vec step = magnitude(extreme_of(weights)) / float(limit);
  return {step * (1 + 0x1p-10f) + 0x1p-25f, splat(128)};  // float16 must not round it down
}

template <int Size>
Grid fit_scale(const Vec (&weights)[Size], Vec (&importance)[Size]) {
  const Vec extreme = extreme_of(weights);
  Vec best{}, scale = extreme / -8;
  rate_importance(weights, extreme, importance);
  for (int stretch = -kStretches; stretch <= kStretches; ++stretch) {
    const Vec inverse = extreme == 0 ? Vec{} : -(8 + stretch * kStretchStep) / extreme;
    Vec product{}, squares{};
    for (int i = 0; i < Size; ++i) {
      const Vec level = nearest(weights[i] * inverse, -8, 7), weighted = level * importance[i];
      product = fma(weights[i], weighted, product), squares = fma(level, weighted, squares);
    }
    const Vec fitted = product / max(squares, splat(kTiny)), explained = fitted * product;
    scale = explained > best ? fitted : scale, best = max(explained, best);
  }
  return {scale, splat(8)};
}

template <int Size>
Grid fit_scale_and_zero(const Vec (&weights)[Size], Vec (&importance)[Size]) {
  Vec low{}, high{}, mean{}, mass{};
  rate_importance(weights, extreme_of(weights), importance);
  for (int i = 0; i < Size; ++i) {
    low = min(low, weights[i]), high = max(high, weights[i]);
    mean = fma(weights[i], importance[i], mean), mass += importance[i];
  }
  mean /= mass;
  const Vec width = max(high - low, splat(kTiny));
  Vec best{};
  Grid grid{width / 15, -low / width * 15};
  for (int stretch = -kStretches; stretch <= kStretches; ++stretch) {
    const Vec inverse = (15 + stretch * kStretchStep) / width, origin = 7.5f - (low + width / 2) * inverse;
    Vec product{}, squares{}, total{};
    for (int i = 0; i < Size; ++i) {
      const Vec level = nearest(fma(weights[i], inverse, origin), 0, 15), weighted = level * importance[i];
      product = fma(weights[i] - mean, weighted, product), squares = fma(level, weighted, squares), total += weighted;
    }
    const Vec middle = total / mass, spread = squares - middle * total, fitted = product / spread;
    const Vec zero = middle - mean / fitted, explained = fitted * product;
    const IntVec better = (spread > kMinSpread) & (explained > best) & (zero > -8) & (zero < 24);
    best = better ? explained : best;
    grid = {better ? fitted : grid.scale, better ? zero : grid.zero};
  }
  return grid;
}

// Rounds `values` to float16, stores the first `count` and returns them all.
Vec store_halves(Float16* to, int64_t count, Vec values) {
  Float16 halves[kLanes];
  store(halves, values);
  std::copy_n(halves, count, to);
  return load(halves);
}

// Up to kLanes groups, numbered through all the rows. Each lane of `by_input` holds one.
template <int Size>
struct Batch {
  static constexpr int kVectors = Size / kLanes;
  Vec by_group[kLanes][kVectors] = {}, by_input[Size];

  template <class T>
  Batch(const T* rows, int64_t stride, int64_t inputs, int64_t first, int64_t count) {
    const int64_t groups = ceil_div(inputs, Size);
    for (int64_t lane = 0, row = first / groups, at = first % groups * Size; lane < count; ++lane, at += Size) {
      if (at >= inputs) ++row, at = 0;
      const T* from = rows + row * stride + at;
      T padded[Size];
      if (at + Size > inputs) std::fill(std::copy_n(from, inputs - at, padded), padded + Size, T{}), from = padded;
      for (int i = 0; i < kVectors; ++i) by_group[lane][i] = load(from + i * kLanes);
    }
    for (int i = 0; i < kVectors; ++i) {
      Vec square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = by_group[lane][i];
      transpose(square);
      std::copy_n(square, kLanes, by_input + i * kLanes);
    }
  }
};

template <int Size, class T>
void quantize_batch(const FloatMatrix& source, Format format, int64_t first, int64_t count, const Codes& out) {
  const Batch<Size> weights((const T*)source.values, source.inputs, source.inputs, first, count);
  Grid grid;
  if (format.bits > 4) {
    grid = cover_peak(weights.by_input, (1 << (format.bits - 1)) - 1);
  } else {
    Batch<Size> importance(source.importance, 0, source.inputs, first, count);
    grid = (format.has_zeros ? fit_scale_and_zero<Size> : fit_scale<Size>)(weights.by_input, importance.by_input);
  }
  Vec poison{};  // zero, or NaN for a group with a weight that is not finite
  for (const Vec weight : weights.by_input) poison += weight * 0;
  grid.scale = store_halves((Float16*)out.scales + first, count, grid.scale + poison);
  if (format.has_zeros) grid.zero = store_halves(out.zeros + first, count, grid.zero);

  const Vec inverse = grid.scale == 0 ? Vec{} : 1 / grid.scale;
  for (int64_t lane = 0; lane < count; ++lane)
    for (int i = 0; i < Size / kLanes; ++i) {
      const Vec codes = nearest(weights.by_group[lane][i] * inverse[lane] + grid.zero[lane], 0, format.bits == 4 ? 15 : 255);
      store_bytes(out.codes + (first + lane) * Size + i * kLanes, (BitVec) __builtin_convertvector(codes, IntVec));
    }
}

}  // namespace

void quantize(const FloatMatrix& source, Format format, const Codes& out) {
  const int64_t groups = source.outputs * ceil_div(source.inputs, format.group_size), per_task = kTaskBatches * kLanes;
  with_float_type(source.element, [&]<class T>() {
    auto* const run = format.group_size == 32 ? quantize_batch<32, T> : quantize_batch<64, T>;
    parallel_for(ceil_div(groups, per_task), [&](int64_t task) {
      for (int64_t first = task * per_task; first < std::min(groups, (task + 1) * per_task); first += kLanes)
        run(source, format, first, std::min<int64_t>(kLanes, groups - first), out);
    });
  });
}

}  // namespace alula
