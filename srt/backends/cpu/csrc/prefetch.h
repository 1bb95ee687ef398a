// How a product streams its weights from memory.
#pragma once

#include "vec.h"

namespace alula {

constexpr int kPage = 4096, kPageLines = kPage / 64, kInterleavedPages = 8;

// For each cache line of two pages: the bytes from it to the line that is fetched into L1 while it is read.
using Leads = std::array<int64_t, 2 * kPageLines>;

constexpr Leads kNearLeads = [] {
  Leads leads;
  leads.fill(kPage / 4);
  return leads;
}();

// Each line of a group of 8 fetches from another of the next 8 pages. Together they take every line
// of each page, in order.
constexpr Leads kInterleavedLeads = [] {
  Leads leads;
  for (int i = 0; i < 2 * kPageLines; ++i) {
    const int line = i % kPageLines, page = 1 + line % kInterleavedPages;
    const int fetched = (kInterleavedPages - page) * (kPageLines / kInterleavedPages) + line / kInterleavedPages;
    leads[i] = page * kPage + (fetched - line) * 64;
  }
  return leads;
}();

// An Ice Lake's core reads 8 pages side by side over a third faster than one after the other.
inline bool interleaves_pages() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Keeps memory busy while a tile of rows works through a panel. A lone tile fetches just ahead of
// itself. Several tiles each fetch a share of the next panel, since all but the first find theirs
// in cache.
class Prefetch {
 public:
  Prefetch(const void* start, int64_t bytes_read, const void* next_panel, int64_t tile, int64_t tiles)
      : lead_(tiles == 1 ? kPage : uintptr_t(next_panel) - uintptr_t(start) + bytes_read * tile / tiles),
        lag_(((tiles - 1) << kFraction) / tiles) {
    if (tiles == 1 && interleaves_pages()) leads_ = kInterleavedLeads.data(), lead_ = 0;
    // Fetching just ahead does not get over a gap, such as that between two experts.
    if (tiles == 1 && uintptr_t(next_panel) != uintptr_t(start) + bytes_read) prefetch_bytes(next_panel, kPage);
  }

  // Call for each line of 64 bytes as it is read, counted from `start` and within a page of it,
  __attribute__((always_inline)) void fetch(const void* start, int line = 0) const {
    const uintptr_t at = uintptr_t(start);
    __builtin_prefetch((const void*)(at + lead_ + 64 * line), 0, 2);
    __builtin_prefetch((const void*)(at + led(at, line)), 0, 3);
  }

  // or this, to fetch into L2 alone,
  __attribute__((always_inline)) void fetch_far(const void* start, int line) const {
    const uintptr_t at = uintptr_t(start);
    __builtin_prefetch((const void*)(at + lead_ + led(at, line)), 0, 2);
  }

  // and this after each few hundred bytes.
  void advance(uint64_t bytes) { lead_ -= bytes * lag_ >> kFraction; }

  // Both, and moves `now` on.
  template <int Bytes>
  __attribute__((always_inline)) void pass(const uint8_t*& now) {
    for (int line = 0; 64 * line < Bytes; ++line) fetch(now, line);
    now += Bytes, advance(Bytes);
  }

 private:
  __attribute__((always_inline)) int64_t led(uintptr_t start, int line) const { return (leads_ + start / 64 % kPageLines)[line] + 64 * line; }

  static constexpr int kFraction = 6;  // fixed-point bits
  uint64_t lead_;                      // from what is read to what is fetched into L2
  uint64_t lag_;                       // what that loses for each byte read
  const int64_t* leads_ = kNearLeads.data();
};

}  // namespace alula
