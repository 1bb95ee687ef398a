// How both matrix products share out their work.
#pragma once

#include "kernels.h"
#include "prefetch.h"
#include "thread_pool.h"

namespace alula {

// Of weights. A task reads about the first, or up to the second while every thread has enough tasks.
constexpr int64_t kTaskBytes = 64 << 10, kMaxTaskBytes = 192 << 10;

constexpr int kTasksPerThread = 4;  // so that the last to end is not waited for long

// A product's rows are cut into *blocks* that stay in L2, and those into tiles, both of nearly equal
// heights. A *wave* is the blocks that are rounded together and then multiplied together: one, unless
// its panels alone would be too few tasks.
struct Wave {
  int64_t all_rows, all_blocks, first_block, blocks, tile_rows, panels;

  int64_t block_start(int64_t block) const { return all_rows * (first_block + block) / all_blocks; }
  int64_t first_row() const { return block_start(0); }
  int64_t rows() const { return block_start(blocks) - first_row(); }
  int64_t max_block_rows() const { return ceil_div(all_rows, all_blocks); }

  // Runs body(first row, rows, first, last) for shares of each tile's spans, which have so many inputs.
  template <class Body>
  void for_each_tile(int64_t spans, int64_t span_inputs, const Body& body) const {
    const int64_t max_tiles = ceil_div(max_block_rows(), tile_rows), inputs = rows() * spans * span_inputs;
    const int64_t task_inputs = std::clamp<int64_t>(inputs / (kTasksPerThread * num_threads()), 2 << 10, 8 << 10);
    const int64_t shares = std::max<int64_t>(1, inputs / (blocks * max_tiles * task_inputs));
    parallel_for(blocks * max_tiles * shares, [&](int64_t task) {
      const int64_t block = task / shares / max_tiles, tile = task / shares % max_tiles, share = task % shares;
      const int64_t start = block_start(block), rows = block_start(block + 1) - start, tiles = ceil_div(rows, tile_rows);
      const int64_t first = rows * tile / tiles;
      if (tile < tiles) body(start + first, rows * (tile + 1) / tiles - first, spans * share / shares, spans * (share + 1) / shares);
    });
  }

  // Runs body(first row, rows, panel) for each block and panel.
  template <class Body>
  void for_each_panel(int64_t bytes_read, const Body& body) const {
    const int64_t count = blocks * panels;
    const int64_t per_task = std::clamp<int64_t>(count / (kTasksPerThread * num_threads()), 1, std::max<int64_t>(1, kMaxTaskBytes / bytes_read));
    parallel_for(ceil_div(count, per_task), [&](int64_t task) {
      for (int64_t i = task * per_task, end = std::min(count, i + per_task); i < end;) {
        const int64_t block = i / panels, start = block_start(block), rows = block_start(block + 1) - start;
        for (int64_t panel = i % panels; i < end && panel < panels; ++i, ++panel) body(start, rows, panel);
      }
    });
  }
};

template <class Body>
void for_each_wave(int64_t rows, int64_t outputs, int64_t tile_rows, int64_t block_rows, const Body& body) {
  const int64_t panels = ceil_div(outputs, kPanelWidth);
  // Each block reads the weights again, so smaller ones are only for threads that would have nothing to do.
  const int64_t blocks = std::max(ceil_div(rows, block_rows), std::min(ceil_div(rows, tile_rows), num_threads() / panels));
  const int64_t waves = std::max<int64_t>(blocks / ceil_div(kTasksPerThread * num_threads(), panels), blocks > 0);
  for (int64_t i = 0; i < waves; ++i) {
    const int64_t first = blocks * i / waves;
    body(Wave{rows, blocks, first, blocks * (i + 1) / waves - first, tile_rows, panels});
  }
}

// For a wave's rounded rows. It is the calling thread's, and lasts until its next call.
inline std::byte* room_for_rows(int64_t bytes) {
  thread_local std::vector<Vec> memory;
  memory.resize(std::max<size_t>(memory.size(), ceil_div(bytes, sizeof(Vec))));
  return (std::byte*)memory.data();
}

}  // namespace alula
