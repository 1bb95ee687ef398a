// Serves quantized products, for tests that cannot load the kernels into Python.
//
// It first prints the instruction sets that it finds. A request is a Header and then arrays, each
// after its size. The reply is the product of the first row, of the first two, and so on.
#include <cstdio>

#include "instruction_sets.h"
#include "thread_pool.h"
#include "weights.h"

using namespace alula;

struct Header {
  int64_t bits, group_size, has_zeros, levels, is_nested, rows, outputs, inputs;
};

template <class T>
std::vector<T> read_array() {
  int64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::abort();
  std::vector<T> values(bytes / sizeof(T));
  if (std::fread(values.data(), sizeof(T), values.size(), stdin) != values.size()) std::abort();
  return values;
}

int main() {
  for (const std::string& name : supported_instruction_sets()) std::printf("%s ", name.c_str());
  std::puts("");
  set_num_threads(3, 1, {});
  for (Header header; std::fread(&header, sizeof header, 1, stdin);) {
    const auto [bits, group_size, has_zeros, levels, is_nested, rows, outputs, inputs] = header;
    const Format format{int(bits), group_size, bool(has_zeros), Levels(levels), bool(is_nested)};
    auto codes = read_array<uint8_t>(), scales = read_array<uint8_t>();
    auto zeros = read_array<Float16>();
    auto multiples = read_array<uint8_t>();
    const auto order = read_array<int64_t>();
    auto x = read_array<float>();

    QuantizedWeight weight{nullptr, format, outputs, inputs, int64_t(codes.size()) / outputs / format.block_size(), order};
    std::vector<uint8_t> panels(ceil_div(outputs, kPanelWidth) * weight.panel_bytes());
    weight.panels = panels.data();
    pack_codes({codes.data(), scales.data(), zeros.data(), multiples.data()}, weight);
    for (int64_t count = 1; count <= rows; ++count) {
      std::vector<float> out(count * outputs);
      quantized_linear({x.data(), count, inputs}, weight, {out.data(), count, outputs});
      std::fwrite(out.data(), sizeof(float), out.size(), stdout);
    }
  }
}
