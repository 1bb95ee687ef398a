// Intel's tile instructions. They are written out since GCC's intrinsics do not tell the compiler
// which memory they read, and take a tile's number only as a literal.
#ifndef ALULA_AMX_H  // the tests' emulator stands in for this file
#define ALULA_AMX_H

#include <cstdint>

#include "instruction_sets.h"

namespace alula::amx {

inline bool request() { return request_tile_registers(); }

// Each thread has its own configuration, and loading one zeroes the tiles.
inline void load_config(const void* config) { asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }
inline void release() { asm volatile("tilerelease"); }

template <int Tile>
inline void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
inline void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Sums[m][n] += Rows[m][k] * Lines[k][n], where an entry of the last two is a pair of bfloat16.
template <int Sums, int Rows, int Lines>
inline void add_pair_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Rows), "i"(Lines));
}

}  // namespace alula::amx

#endif
