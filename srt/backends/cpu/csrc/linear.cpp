// The matrix product. Weights are read once, front to back, while a register tile covers all the
// rows, so the first rows of a pass cost no more than the memory traffic.
//
// Each output is one chain of multiply-adds over the inputs in order, whatever the tiling. AMX adds
// each run of inputs as one link of that chain.
#include "dot_products.h"
#include "panels.h"

#if defined(__AMX_TILE__)
#include "amx_config.h"
#endif

namespace alula {
namespace {

constexpr int kRun = 16;  // words of one row that stay together in a tile

// Inputs in a 32-bit word of the activations. For two, they are rounded to bfloat16.
template <class T>
constexpr int kWordInputs = kHasPairProducts && std::is_same_v<T, BFloat16> ? 2 : 1;

#if defined(__AMX_TILE__)
template <class T>
constexpr bool kUsesAmx = kWordInputs<T> == 2;
#else
template <class T>
constexpr bool kUsesAmx = false;
#endif

// In vectors, a row has two sums, and the operands need room.
template <class T>
constexpr int kTileRows = kUsesAmx<T> ? 32 : (kRegisters - 4) / 2;

// Activations that stay in L2.
template <class T>
constexpr int64_t kBlockRows = kUsesAmx<T> ? 64 : 60;
constexpr int64_t kBlockWords = 2048;

// A line is one word's weights in a panel.
template <class T>
constexpr int kLine = kPanelWidth * kWordInputs<T>;

// Where bfloat16 must be widened, two columns share a 32-bit lane: that takes a shift and a mask
// and no shuffle.
template <class T>
constexpr uint64_t place_in_panel(uint64_t input, int column) {
  if (kWordInputs<T> == 2) return input / 2 * kLine<T> + column * 2 + input % 2;
  return input * kLine<T> + (std::is_same_v<T, BFloat16> ? column % kLanes * 2 + column / kLanes : column);
}

template <class T>
inline std::pair<Vec, Vec> load_line(const T* line) {
  if constexpr (kWordInputs<T> == 2) {
    return {load_as<Vec>(line), load_as<Vec>(line + 2 * kLanes)};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto pairs = load_as<BitVec>(line);
    return {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000)};
  } else {
    return {load(line), load(line + kLanes)};
  }
}

template <class T>
inline Vec add_products(Vec sum, Vec weights, Vec words) {
  if constexpr (kWordInputs<T> == 2) return add_pair_products(sum, weights, words);
  return fma(weights, words, sum);
}

// sums[Rows][kPanelWidth] += x * lines, with x laid out as [words / kRun, Rows, kRun].
template <class T, int Rows>
__attribute__((noinline)) void multiply_tile(const uint32_t* x, const T* lines, int64_t words,
                                             Prefetch prefetch, Vec (*sums)[2]) {
  Vec low[Rows], high[Rows];
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) low[row] = sums[row][0], high[row] = sums[row][1];
  constexpr int kLineBytes = kLine<T> * sizeof(T);
  for (; words > 0; words -= kRun, x += Rows * kRun, prefetch.advance(kRun * kLineBytes)) {
    const uint32_t* const end = x + std::min<int64_t>(words, kRun);
#pragma GCC unroll 1
    for (const uint32_t* word = x; word < end; ++word, lines += kLine<T>) {
      for (int line = 0; 64 * line < kLineBytes; ++line) prefetch.fetch(lines, line);
      const auto [first, second] = load_line(lines);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const auto value = (Vec)(BitVec{} + word[row * kRun]);
        low[row] = add_products<T>(low[row], first, value);
        high[row] = add_products<T>(high[row], second, value);
      }
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) sums[row][0] = low[row], sums[row][1] = high[row];
}

#if defined(__AMX_TILE__)
// The same. A run of 16 rows is one of AMX's operands as it lies, and half of a run's lines the other.
void multiply_in_tiles(const uint32_t* x, int rows, const BFloat16* lines, int64_t words, Prefetch prefetch, Vec (*sums)[2]) {
  constexpr int kLineBytes = kLine<BFloat16> * sizeof(BFloat16), kSumsBytes = sizeof sums[0];
  const int upper = std::min(rows, amx::kRows), lower = rows - upper;
  const amx::Config config(upper, lower, kRun);
  amx::load<0>(&sums[0][0], kSumsBytes), amx::load<1>(&sums[0][1], kSumsBytes);
  if (lower) amx::load<2>(&sums[upper][0], kSumsBytes), amx::load<3>(&sums[upper][1], kSumsBytes);
  BFloat16 padded[kRun * kLine<BFloat16>];
  for (; words > 0; words -= kRun, x += rows * kRun, lines += std::size(padded), prefetch.advance(sizeof padded)) {
    for (size_t line = 0; 64 * line < sizeof padded; ++line) prefetch.fetch_far(lines, line);
    if (words < kRun) [[unlikely]] {  // what follows the panel could be NaN, or not there
      std::fill(std::copy_n(lines, words * kLine<BFloat16>, padded), std::end(padded), BFloat16{});
      lines = padded;
    }
    amx::load<4>(x, amx::kRowBytes);
    amx::load<6>(lines, kLineBytes), amx::add_pair_products<0, 4, 6>();
    amx::load<7>(lines + kPanelWidth, kLineBytes), amx::add_pair_products<1, 4, 7>();
    if (lower) amx::load<5>(x + upper * kRun, amx::kRowBytes), amx::add_pair_products<2, 5, 6>(), amx::add_pair_products<3, 5, 7>();
  }
  amx::store<0>(&sums[0][0], kSumsBytes), amx::store<1>(&sums[0][1], kSumsBytes);
  if (lower) amx::store<2>(&sums[upper][0], kSumsBytes), amx::store<3>(&sums[upper][1], kSumsBytes);
}
#endif

// Some rows and inputs of the activations, in tiles.
struct Block {
  int64_t first_row, rows, first_input, words;
  const uint32_t* tiled;
};

// The run of a row's words that starts at word `first`.
template <class T>
void copy_run(const float* row, int64_t inputs, int64_t first, void* to) {
  for (int64_t word = 0; word < kRun && (first + word) * kWordInputs<T> < inputs; word += kLanes) {
    const int64_t i = (first + word) * kWordInputs<T>;
    Vec words = load_upto(row + i, inputs - i);
    if constexpr (kWordInputs<T> == 2) words = round_to_pairs(words, load_upto(row + i + kLanes, inputs - i - kLanes));
    std::memcpy((uint32_t*)to + word, &words, sizeof words);
  }
}

template <class T>
T* panel_start(const PackedWeight& weight, int64_t panel) {
  return (T*)weight.panels + panel * panel_depth(weight.inputs) * kPanelWidth;
}

template <class T>
void multiply_panel(const Block& block, const PackedWeight& weight, int64_t panel, const void* next, Matrix out) {
  const T* lines = panel_start<T>(weight, panel) + block.first_input * kPanelWidth;
  const int64_t column = panel * kPanelWidth, tiles = ceil_div(block.rows, kTileRows<T>);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const Prefetch prefetch(lines, block.words * kLine<T> * sizeof(T), (const T*)next + block.first_input * kPanelWidth, tile, tiles);
    const int64_t start = block.rows * tile / tiles, rows = block.rows * (tile + 1) / tiles - start;
    const uint32_t* const x = block.tiled + start * round_up(block.words, kRun);
    Vec sums[kTileRows<T>][2];
    const auto for_each_sum = [&](const auto& body) {
      for (int64_t row = 0; row < rows; ++row)
        for (int half = 0; half < 2; ++half) {
          const int64_t at = column + half * kLanes;
          body(sums[row][half], out[block.first_row + start + row] + at, at);
        }
    };
    for_each_sum([&](Vec& sum, const float* partial, int64_t at) {
      __builtin_prefetch(partial, 1);
      sum = block.first_input && at < weight.outputs ? load_upto(partial, weight.outputs - at) : Vec{};
    });
    if constexpr (kUsesAmx<T>) multiply_in_tiles(x, rows, lines, block.words, prefetch, sums);
    else with_constant<kTileRows<T>>(rows, [&]<int Rows>() { multiply_tile<T, Rows>(x, lines, block.words, prefetch, sums); });
    for_each_sum([&](Vec& sum, float* result, int64_t at) {
      store_upto(result, weight.outputs - at, sum);
    });
  }
}

template <class T>
void multiply(Matrix x, const PackedWeight& weight, Matrix out) {
  for_each_wave(x.rows, weight.outputs, kTileRows<T>, kBlockRows<T>, [&](const Wave& wave) {
    const int64_t max_inputs = kBlockRows<T> / wave.max_block_rows() * kBlockWords * kWordInputs<T>;
    for (int64_t first_input = 0; first_input < x.columns; first_input += max_inputs) {
      const int64_t inputs = std::min(max_inputs, x.columns - first_input);
      const int64_t words = ceil_div(inputs, kWordInputs<T>), runs = ceil_div(words, kRun);
      // Rows that lie a power of two apart would evict each other from L1, hence the copy.
      auto* const tiled = (uint32_t*)room_for_rows(wave.rows() * runs * kRun * sizeof(uint32_t));
      const auto tiles_from = [&](int64_t row) { return tiled + (row - wave.first_row()) * runs * kRun; };
      wave.for_each_tile(runs, kRun * kWordInputs<T>, [&](int64_t start, int64_t rows, int64_t first, int64_t last) {
        uint32_t* to = tiles_from(start) + first * rows * kRun;
        for (int64_t run = first; run < last; ++run)
          for (int64_t row = 0; row < rows; ++row, to += kRun) copy_run<T>(x[start + row] + first_input, inputs, run * kRun, to);
      });
      wave.for_each_panel(inputs * kPanelWidth * sizeof(T), [&](int64_t start, int64_t rows, int64_t panel) {
        multiply_panel<T>({start, rows, first_input, words, tiles_from(start)}, weight, panel, panel_start<T>(weight, panel + 1), out);
      });
    }
  });
}

template <class T>
struct FloatProduct : Product {
  PackedWeight weight;
  int64_t words;

  explicit FloatProduct(const PackedWeight& source) : weight(source), words(ceil_div(source.inputs, kWordInputs<T>)) {
    panels = (const std::byte*)weight.panels, outputs = weight.outputs, inputs = weight.inputs;
    panel_bytes = panel_depth(inputs) * kPanelWidth * sizeof(T);
    tile_rows = kTileRows<T>, pieces = ceil_div(words, kRun), piece_bytes = kRun * sizeof(uint32_t);
  }

  void round(const float* row, std::byte* to, int64_t stride) const override {
    for (int64_t run = 0; run < words; run += kRun, to += stride) copy_run<T>(row, inputs, run, to);
  }

  bool rounds_like(const Product& other) const override { return dynamic_cast<const FloatProduct*>(&other); }

  void multiply(const std::byte* tiles, int64_t panel, const void* next, Matrix out) const override {
    multiply_panel<T>({0, out.rows, 0, words, (const uint32_t*)tiles}, weight, panel, next, out);
  }
};

}  // namespace

const bool kPacksPairs = kHasPairProducts;

void linear(Matrix x, const PackedWeight& weight, Matrix out) {
  with_float_type(weight.element, [&]<class T>() { multiply<T>(x, weight, out); });
}

std::shared_ptr<const Product> product_of(const PackedWeight& weight) {
  std::shared_ptr<const Product> product;
  with_float_type(weight.element, [&]<class T>() { product = std::make_shared<FloatProduct<T>>(weight); });
  return product;
}

void pack(const void* source, const PackedWeight& weight) {
  with_float_type(weight.element, [&]<class T>() {
    parallel_for(ceil_div(weight.outputs, kPanelWidth), [&](int64_t panel) {
      T* lines = panel_start<T>(weight, panel);
      const int64_t columns = std::min<int64_t>(kPanelWidth, weight.outputs - panel * kPanelWidth);
      if (columns < kPanelWidth || weight.inputs % 2) std::fill(lines, panel_start<T>(weight, panel + 1), T{});
      constexpr int64_t kSlice = 128;  // inputs that stay in L1 while their columns are filled
      for (int64_t first = 0; first < weight.inputs; first += kSlice) {
        const uint64_t last = std::min(first + kSlice, weight.inputs);
        for (int column = 0; column < columns; ++column) {
          const T* from = (const T*)source + (panel * kPanelWidth + column) * weight.inputs;
#pragma GCC unroll 8
          for (uint64_t input = first; input < last; ++input) lines[place_in_panel<T>(input, column)] = from[input];
        }
      }
    });
  });
}

// Reads the packed form, so that a tied embedding is held only once.
void embed(Indices token_ids, const PackedWeight& weight, Matrix out) {
  check_indices(token_ids, weight.outputs, "token id");
  with_float_type(weight.element, [&]<class T>() {
    parallel_for(out.rows, [&](int64_t row) {
      const T* lines = panel_start<T>(weight, token_ids[row] / kPanelWidth);
      const int column = token_ids[row] % kPanelWidth;
      for (int64_t first = 0; first < weight.inputs; first += kLanes) {
        T values[kLanes] = {};
        for (int64_t input = first; input < std::min(first + kLanes, weight.inputs); ++input)
          values[input - first] = lines[place_in_panel<T>(input, column)];
        store_upto(out[row] + first, weight.inputs - first, load(values));
      }
    });
  });
}

}  // namespace alula
