#include "peaks.h"

#include "dot_products.h"
#include "prefetch.h"
#include "thread_pool.h"

#if defined(__AMX_TILE__)
#include "amx_config.h"
#endif

namespace alula {
namespace {

template <class Body>
int64_t on_every_thread(int64_t multiply_adds, const Body& body) {
  parallel_for(num_threads(), [&](int64_t) { body(); });
  return num_threads() * multiply_adds;
}

// add(sum, a, b) makes `depth` multiply-adds in each lane. There are enough sums to hide its latency.
template <class Add>
int64_t repeat(int64_t steps, int depth, const Add& add) {
  constexpr int kSums = kRegisters * 3 / 4;
  return on_every_thread(steps * kSums * kLanes * depth, [&] {
    IntVec sums[kSums] = {}, a{}, b{};
    for (int64_t step = 0; step < steps; ++step)
#pragma GCC unroll 24
      for (IntVec& sum : sums) {
        settle(a, b);
        IntVec next = add(sum, a, b);
        settle(next, a);
        sum = next;
      }
  });
}

}  // namespace

void read_memory(const uint8_t* start, int64_t size) {
  constexpr int64_t kTaskBytes = 64 << 10;
  const Prefetch prefetch(start, size, start + size, 0, 1);
  parallel_for(ceil_div(size, kTaskBytes), [&](int64_t task) {
    for (int64_t at = task * kTaskBytes; at < std::min(size, (task + 1) * kTaskBytes); at += 64) {
      prefetch.fetch(start + at);
      [[maybe_unused]] const uint8_t byte = *(const volatile uint8_t*)(start + at);
    }
  });
}

int64_t multiply_bytes(int64_t steps) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  return repeat(steps, 8, [](IntVec sum, IntVec a, IntVec b) { return vmmlaq_s32(sum, (int8x16_t)a, (int8x16_t)b); });
#else
  return repeat(steps, 4, [](IntVec sum, IntVec a, IntVec b) {
    return kHasQuadProducts ? add_quad_products(sum, a, b) : add_halves(sum, pair_products(a, b));
  });
#endif
}

int64_t multiply_bfloat16(int64_t steps) {
#if defined(__AMX_TILE__)
  return on_every_thread(steps * 4 * amx::kRows * amx::kRows * kLanes * 2, [&] {
    const amx::Config config(amx::kRows, amx::kRows, amx::kRows);
    for (int64_t step = 0; step < steps; ++step) {
      amx::add_pair_products<0, 4, 6>(), amx::add_pair_products<1, 4, 7>();
      amx::add_pair_products<2, 5, 6>(), amx::add_pair_products<3, 5, 7>();
    }
  });
#else
  return repeat(steps, kHasPairProducts ? 2 : 1, [](IntVec sum, IntVec a, IntVec b) {
    if constexpr (kHasPairProducts) return (IntVec)add_pair_products((Vec)sum, (Vec)a, (Vec)b);
    else return (IntVec)fma((Vec)a, (Vec)b, (Vec)sum);
  });
#endif
}

}  // namespace alula
