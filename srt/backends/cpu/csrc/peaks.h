// Loops that only read or only multiply, on every thread. Their times bound a product's.
#pragma once

#include <cstdint>

namespace alula {

void read_memory(const uint8_t* start, int64_t size);

// Both return how many multiply-adds they made, by the instructions of this set's products.
int64_t multiply_bytes(int64_t steps);
int64_t multiply_bfloat16(int64_t steps);

}  // namespace alula
