// Tiles of FP8 weights. Their levels are too far apart for bytes, so the inputs stay floats.
#include "tiles.h"

namespace alula {
namespace {

struct Fp8Tile {
  static constexpr int kRows = kRegisters == 32 ? 8 : 5, kBlockRows = 32;

  struct Span {
    static constexpr int kColumns = kStrip, kPieceBytes = kColumns * sizeof(float);
    float values[kColumns];

    static void round(const float* from, std::byte* to, int64_t) { std::memcpy(to, from, kPieceBytes); }
  };

  template <int Rows>
  static void multiply(const std::byte* pieces, const uint8_t* panel, const QuantizedWeight& weight, Prefetch prefetch,
                       Vec (*results)[2]) {
    constexpr int kHeader = kPanelWidth * sizeof(float), kInputs = 64 / kPanelWidth;  // of a cache line
    const auto* x = (const Span*)pieces;
    for (int row = 0; row < Rows; ++row) results[row][0] = results[row][1] = Vec{};
    for (int64_t block = 0; block < weight.blocks; ++block) {
      const auto* const scales = (const float*)panel;
      prefetch.pass<kHeader>(panel);
      Vec low[Rows], high[Rows];
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) low[row] = high[row] = Vec{};
      for (int64_t left = weight.format.group_size; left > 0; left -= kStrip, x += Rows) {
#pragma GCC unroll 1
        for (int first = 0; first < kStrip; first += kInputs) {
          prefetch.fetch(panel), prefetch.advance(64);
#pragma GCC unroll 2
          for (int input = 0; input < kInputs; ++input, panel += kPanelWidth) {
            const auto [low_levels, high_levels] = load_fp8(panel);
#pragma GCC unroll 16
            for (int row = 0; row < Rows; ++row) {
              const Vec value = splat(x[row].values[first + input]);
              low[row] = fma(low_levels, value, low[row]), high[row] = fma(high_levels, value, high[row]);
            }
          }
        }
      }
      const Vec low_scales = load(scales) * 256, high_scales = load(scales + kLanes) * 256;
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        results[row][0] = fma(low[row], low_scales, results[row][0]);
        results[row][1] = fma(high[row], high_scales, results[row][1]);
      }
    }
  }
};

}  // namespace

const TileKernels* fp8_kernels(const Format& format) {
  return format == Format{8, format.group_size, false, Levels::kFp8} ? &kKernelsOf<Fp8Tile> : nullptr;
}

}  // namespace alula
