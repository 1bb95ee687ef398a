#pragma once

#include <type_traits>

#include "vec.h"

namespace alula {

// The generator of ../../noise.py.
class Noise {
 public:
  Noise(uint64_t seed, uint32_t index)
      : inner_(mix(mix(mix(seed + 0x9E3779B9) ^ (seed >> 32)) + index)),
        outer_(mix(mix(index + 0x85EBCA6B) ^ seed)) {}

  template <class Bits>
  Bits bits(Bits token) const {
    return mix<Bits>(mix<Bits>(token ^ inner_) + outer_);
  }

  static float gumbel(uint32_t bits) {
    return -std::log(-std::log1p(-std::min((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
  }

  // At least gumbel(bits). A float's exponent stands in for the logarithm.
  static Vec bound(BitVec bits) {
    const IntVec exponent = ((IntVec) __builtin_convertvector((IntVec)(bits >> 1 | 1), Vec) >> 23) - 127;
    return 0.7f * __builtin_convertvector(33 - exponent, Vec);
  }

 private:
  template <class Bits = uint32_t>
  static Bits mix(std::type_identity_t<Bits> bits) {
    bits = (bits ^ bits >> 16) * 0x21F0AAAD;
    bits = (bits ^ bits >> 15) * 0x735A2D97;
    return bits ^ bits >> 15;
  }

  uint32_t inner_, outer_;
};

}  // namespace alula
