// A tile of integer weights on AMX.
//
// Each part has its own scales, so its sums must leave the tile registers, at a cost that does not
// shrink with the rows. Few rows therefore stay in vectors, which give the same bits.
#pragma once

#include "amx_config.h"
#include "vector_tile.h"

namespace alula {
namespace {

template <Format F>
struct AmxTile : IntegerFormat<F> {
  using Base = IntegerFormat<F>;
  using Base::kPart;
  using typename Base::Grid, typename Base::Inputs, typename Base::Span;

  static constexpr int kRows = amx::kRows, kLines = kPart / 4;

  // A part on its way: it is unpacked, multiplied a step later, and added two more steps later. So
  // tiles and vectors work side by side, and neither reads what the other has only just stored.
  static constexpr int kStages = 4;
  struct Stage {
    IntVec fields[kLines][2], products[kRows][2];
    Grid grids[2];
    const void* lines;
    const Inputs* first_row;
  };

  template <int Turn>
  static void multiply_part(Stage& stage) {
    constexpr int kLow = 2 * Turn, kHigh = kLow + 1, kInputs = 4 + Turn;
    amx::zero<kLow>(), amx::zero<kHigh>();
    amx::load<kInputs>(stage.first_row->values, sizeof(Span));
    amx::load<6>(stage.lines, sizeof stage.fields[0]);
    amx::add_quad_products<kLow, kInputs, 6>();
    amx::load<7>((const IntVec*)stage.lines + 1, sizeof stage.fields[0]);
    amx::add_quad_products<kHigh, kInputs, 7>();
    amx::store<kLow>(&stage.products[0][0], sizeof stage.products[0]);
    amx::store<kHigh>(&stage.products[0][1], sizeof stage.products[0]);
  }

  static void add_rows(const Stage& stage, int rows, bool adds_zeros, Vec (*sums)[2]) {
    const Grid grids[2] = {stage.grids[0], stage.grids[1]};
#pragma GCC unroll 1
    for (int row = 0; row < rows; ++row) {
      const Inputs& x = stage.first_row[row * Base::kParts];
      Vec both[2] = {sums[row][0], sums[row][1]};
      for (int half = 0; half < 2; ++half) {
        Base::add_part(both[half], stage.products[row][half] + x.start, grids[half], x);
        if (adds_zeros) both[half] = fma(grids[half].lift, splat(x.total), both[half]);
      }
      sums[row][0] = both[0], sums[row][1] = both[1];
    }
  }

  __attribute__((noinline)) static void multiply_in_tiles(const Span* x, int rows, const uint8_t* panel, const QuantizedWeight& weight,
                                                          Prefetch prefetch, Vec (*results)[2]) {
    const amx::Config config(rows, rows, kLines);
    const bool adds_zeros = !F.is_nested && Base::has_zeros(weight);
    const uint64_t parts = weight.columns() / kPart;
    Stage stages[kStages];
    uint64_t step = 0;
    const auto finish_step = [&] {
      if (1 <= step && step <= parts) {
        Stage& stage = stages[(step - 1) % kStages];
        step % 2 ? multiply_part<0>(stage) : multiply_part<1>(stage);
      }
      if (step >= kStages - 1) add_rows(stages[(step + 1) % kStages], rows, adds_zeros, results);
      ++step;
    };

    for (int row = 0; row < rows; ++row) results[row][0] = results[row][1] = Vec{};
    Base::for_each_part(panel, weight, prefetch, [&](const uint8_t* header, const uint8_t* multiples, const uint8_t* codes, int part) {
      Stage& stage = stages[step % kStages];
      if constexpr (F.bits == 8) {  // already as a tile reads them
        for (int input = 0; input < kPart; input += 4) Base::cycle_at(codes, input, prefetch);
        stage.lines = codes;
      } else {
        Base::load_lines(codes, prefetch, stage.fields);
        stage.lines = stage.fields;
      }
      for (int half = 0; half < 2; ++half) {
        stage.grids[half] = Base::grid_of(header, multiples, half);
        if (adds_zeros) stage.grids[half].lift = Base::lift_of(header, half);
      }
      stage.first_row = &x->parts[part];
      if (part == Base::kParts - 1) x += rows;
      finish_step();
    });
    while (step < parts + kStages - 1) finish_step();
  }

  template <int Rows>
  static void multiply(const std::byte* pieces, const uint8_t* panel, const QuantizedWeight& weight, Prefetch prefetch,
                       Vec (*results)[2]) {
    if constexpr (Rows <= VectorTile<F>::kRows) VectorTile<F>::template multiply<Rows>(pieces, panel, weight, prefetch, results);
    else multiply_in_tiles((const Span*)pieces, Rows, panel, weight, prefetch, results);
  }
};

}  // namespace
}  // namespace alula
