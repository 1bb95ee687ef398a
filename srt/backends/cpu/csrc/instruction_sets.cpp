#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace alula {
namespace {

#if defined(__x86_64__)

// CPUID's leaf 7. Older compilers have no names for these features.
struct Leaf7 {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Leaf7(unsigned subleaf) {
    if (subleaf == 0 || subleaf <= Leaf7(0).eax) __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

// Only where there is AVX, and so XGETBV.
bool has_amx() {
  constexpr unsigned kFeatures = 1 << 22 | 1 << 24;  // AMX-BF16 and AMX-TILE
  constexpr unsigned kStates = 1 << 17 | 1 << 18;    // in XCR0: the configuration and the tiles
  unsigned saved;
  asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (Leaf7(0).edx & kFeatures) == kFeatures && (saved & kStates) == kStates && request_tile_registers();
}

std::vector<std::string> extensions() {
  std::vector<std::string> names;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      names.push_back("avx512_vnni");
      if (__builtin_cpu_supports("avx512bf16")) {
        // The bfloat16 instruction is known to beat float arithmetic on AMD's cores only.
        names.insert(__builtin_cpu_is("amd") ? names.begin() : names.end(), "avx512_bf16");
        if (has_amx()) names.insert(names.begin(), "amx");
      }
    }
    names.push_back("avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (Leaf7(1).eax & 1 << 4) names.push_back("avx_vnni");
    names.push_back("avx2");
  }
  return names;
}

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))

std::vector<std::string> extensions() {
#if defined(__linux__)
  const bool has_dot = getauxval(AT_HWCAP) & 1 << 20, has_i8mm = getauxval(AT_HWCAP2) & 1 << 13;  // ASIMDDP and I8MM
#else
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
  };
  const bool has_dot = has("hw.optional.arm.FEAT_DotProd"), has_i8mm = has("hw.optional.arm.FEAT_I8MM");
#endif
  std::vector<std::string> names;
  if (has_dot && has_i8mm) names.push_back("arm_i8mm");
  if (has_dot) names.push_back("arm_dotprod");
  return names;
}

#else

std::vector<std::string> extensions() { return {}; }

#endif

}  // namespace

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names = extensions();
  names.push_back("portable");
  return names;
}

bool request_tile_registers() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace alula
