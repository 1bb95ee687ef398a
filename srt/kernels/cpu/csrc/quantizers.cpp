// The quantizers of ../../quantizers.py. Each lane of a vector searches for one group's grid.
#include "kernels.h"
#include "thread_pool.h"

namespace alula {
namespace {

constexpr int kStretches = 8;  // on each side of the plain grid
constexpr float kStretchStep = 1.f / 8, kTiny = 1e-30f;
constexpr int64_t kTaskBatches = 64;

struct Grid {
  Vec scale, zero;
};

inline Vec nearest(Vec x, float low, float high) {
  const Vec rounder = splat(0x1.8p23f);
  return min(max(x, splat(low)), splat(high)) + rounder - rounder;
}

template <int Size>
Grid cover_peak(const Vec (&weights)[Size], int limit) {
  Vec peak{};
  for (const Vec weight : weights) peak = max(peak, max(weight, -weight));
  return {peak / float(limit) * (1 + 0x1p-10f) + 0x1p-25f, splat(128)};  // float16 must not round it down
}

template <int Size>
Grid fit_scale(const Vec (&weights)[Size]) {
  Vec extreme{};
  for (const Vec weight : weights) extreme = max(weight, -weight) > max(extreme, -extreme) ? weight : extreme;
  Vec best{}, scale = extreme / -8;
  for (int stretch = -kStretches; stretch <= kStretches; ++stretch) {
    const Vec inverse = extreme == 0 ? Vec{} : -(8 + stretch * kStretchStep) / extreme;
    Vec product{}, squares{};
    for (const Vec weight : weights) {
      const Vec level = nearest(weight * inverse, -8, 7);
      product = fma(weight, level, product), squares = fma(level, level, squares);
    }
    const Vec fitted = product / max(squares, splat(kTiny)), explained = fitted * product;
    scale = explained > best ? fitted : scale, best = max(explained, best);
  }
  return {scale, splat(8)};
}

template <int Size>
Grid fit_scale_and_zero(const Vec (&weights)[Size]) {
  Vec low{}, high{}, mean{};
  for (const Vec weight : weights) low = min(low, weight), high = max(high, weight), mean += weight / float(Size);
  const Vec width = max(high - low, splat(kTiny));
  Vec best{};
  Grid grid{width / 15, -low / width * 15};
  for (int stretch = -kStretches; stretch <= kStretches; ++stretch) {
    const Vec inverse = (15 + stretch * kStretchStep) / width, origin = 7.5f - (low + width / 2) * inverse;
    Vec product{}, squares{}, total{};
    for (const Vec weight : weights) {
      const Vec level = nearest(fma(weight, inverse, origin), 0, 15);
      product = fma(weight - mean, level, product), squares = fma(level, level, squares), total += level;
    }
    const Vec middle = total / float(Size), fitted = product / max(squares - middle * total, splat(kTiny));
    const Vec zero = middle - mean / fitted, explained = fitted * product;
    const IntVec better = (explained > best) & (zero > -8) & (zero < 24);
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

// Up to kLanes groups, numbered through all the rows.
template <int Size, class T>
void quantize_batch(const T* source, int64_t inputs, Format format, int64_t first, int64_t count, const Codes& out) {
  constexpr int kVectors = Size / kLanes;
  const int64_t groups = ceil_div(inputs, Size);
  Vec by_group[kLanes][kVectors] = {};
  for (int64_t lane = 0, row = first / groups, at = first % groups * Size; lane < count; ++lane, at += Size) {
    if (at >= inputs) ++row, at = 0;
    const T* from = source + row * inputs + at;
    T padded[Size];
    if (at + Size > inputs) std::fill(std::copy_n(from, inputs - at, padded), padded + Size, T{}), from = padded;
    for (int i = 0; i < kVectors; ++i) by_group[lane][i] = load(from + i * kLanes);
  }

  Vec weights[Size], poison{};  // zero, or NaN for a group with a weight that is not finite
  for (int i = 0; i < kVectors; ++i) {
    Vec square[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = by_group[lane][i];
    transpose(square);
    for (int j = 0; j < kLanes; ++j) weights[i * kLanes + j] = square[j], poison += square[j] * 0;
  }
  Grid grid = format.bits > 4     ? cover_peak(weights, (1 << (format.bits - 1)) - 1)
              : format.has_zeros ? fit_scale_and_zero(weights)
                                 : fit_scale(weights);
  grid.scale = store_halves(out.scales + first, count, grid.scale + poison);
  if (format.has_zeros) grid.zero = store_halves(out.zeros + first, count, grid.zero);

  const Vec inverse = grid.scale == 0 ? Vec{} : 1 / grid.scale;
  for (int64_t lane = 0; lane < count; ++lane)
    for (int i = 0; i < kVectors; ++i) {
      const Vec codes = nearest(by_group[lane][i] * inverse[lane] + grid.zero[lane], 0, format.bits == 4 ? 15 : 255);
      store_bytes(out.codes + (first + lane) * Size + i * kLanes, (BitVec) __builtin_convertvector(codes, IntVec));
    }
}

}  // namespace

void quantize(const void* source, Element element, int64_t outputs, int64_t inputs, Format format, const Codes& out) {
  const int64_t groups = outputs * ceil_div(inputs, format.group_size), per_task = kTaskBatches * kLanes;
  with_float_type(element, [&]<class T>() {
    auto* const run = format.group_size == 32 ? quantize_batch<32, T> : quantize_batch<64, T>;
    parallel_for(ceil_div(groups, per_task), [&](int64_t task) {
      for (int64_t first = task * per_task; first < std::min(groups, (task + 1) * per_task); first += kLanes)
        run((const T*)source, inputs, format, first, std::min<int64_t>(kLanes, groups - first), out);
    });
  });
}

}  // namespace alula
