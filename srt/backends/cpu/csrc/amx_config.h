// The shapes of AMX's tiles during one product.
#pragma once

#include "amx.h"

namespace alula::amx {

constexpr int kRows = 16, kRowBytes = 64;  // of the largest tile

// Holds while it lives. PyTorch shapes the tiles of its thread too, so nothing outlasts a product.
//
// Tiles 0 to 3 are two by two sums. Tiles 4 and 5 are the rows of the first two and of the others,
// and tiles 6 and 7 are the halves of a panel's lines.
class Config {
 public:
  // A second tile of no rows is left out.
  Config(int first_rows, int second_rows, int lines) {
    for (int i = 0; i < 2; ++i) {
      const int rows = i ? second_rows : first_rows;
      shape(2 * i, rows, kRowBytes), shape(2 * i + 1, rows, kRowBytes);
      shape(4 + i, rows, 4 * lines), shape(6 + i, lines, kRowBytes);
    }
    load_config(this);
  }
  Config(const Config&) = delete;
  ~Config() { release(); }

 private:
  void shape(int tile, int rows, int bytes) { rows_[tile] = rows, bytes_[tile] = rows ? bytes : 0; }

  [[maybe_unused]] alignas(64) uint8_t header_[16] = {1};  // the palette, and zeros
  uint16_t bytes_[16] = {};
  uint8_t rows_[16] = {};
};

static_assert(sizeof(Config) == 64);

}  // namespace alula::amx
