cmake_minimum_required(VERSION 3.18)
project(alula_cpu_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(CheckCXXSourceCompiles)

# Each set's flags. They include those of every set whose objects it shares.
set(portable "")
set(avx2 -mavx2 -mfma -mf16c)
set(avx_vnni ${avx2} -mavxvnni)
set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
set(avx512_vnni ${avx512} -mavx512vnni)
set(avx512_bf16 ${avx512_vnni} -mavx512bf16)
set(amx ${avx512_bf16} -mamx-tile -mamx-bf16)
set(arm_dotprod -march=armv8.2-a+dotprod)
set(arm_i8mm -march=armv8.2-a+dotprod+i8mm)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # which would start all of a tile's work at once, and spill it
  list(APPEND arm_dotprod -fno-schedule-insns)
  list(APPEND arm_i8mm -fno-schedule-insns)
endif()

# The parts of a module.
set(common attention.cpp bindings.cpp codes.cpp correction.cpp draft_bindings.cpp experts.cpp
  fp8_tiles.cpp gated_delta.cpp growth.cpp mixed.cpp quantized.cpp quantizers.cpp rowwise.cpp
  sampling.cpp thread_pool.cpp trees.cpp weight_bindings.cpp)
set(floats linear.cpp)
set(integers integer_tiles.cpp)
set(detection instruction_sets.cpp)

# The compiler must not fuse or reorder sums: their order is what makes rows invariant.
set(options -O3 -ffp-contract=off -fno-stack-protector -Wall -Wextra)

function(link_part module part isa)
  if(NOT TARGET ${isa}_${part})
    add_library(${isa}_${part} OBJECT ${${part}})
    target_compile_options(${isa}_${part} PRIVATE ${options} ${${isa}})
    if(part STREQUAL "common")
      target_link_libraries(${isa}_${part} PRIVATE nanobind-static)
    endif()
  endif()
  target_link_libraries(${module} PRIVATE ${isa}_${part})
endfunction()

# One module an instruction set, so that the linker cannot hand AVX-512 code to an AVX2 caller.
# Each part is that of the first set with the same code, and is compiled once.
function(add_kernels isa common_isa floats_isa integers_isa)
  nanobind_add_module(_${isa} NOMINSIZE NB_DOMAIN alula_${isa} module.cpp peaks.cpp)
  target_compile_options(_${isa} PRIVATE ${options} ${${isa}})
  target_compile_definitions(_${isa} PRIVATE MODULE_NAME=_${isa})
  link_part(_${isa} common ${common_isa})
  link_part(_${isa} floats ${floats_isa})
  link_part(_${isa} integers ${integers_isa})
  link_part(_${isa} detection portable)
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION srt/backends/cpu)
endfunction()

# The same, unless the compiler or its assembler is too old for the set's macro or instruction.
function(add_newer_kernels macro instruction isa)
  list(JOIN ${isa} " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); return ${macro}; }" BUILDS_${isa})
  if(BUILDS_${isa})
    add_kernels(${isa} ${ARGN})
  else()
    message(WARNING "This compiler cannot build the ${isa} kernels, so they are left out.")
  endif()
endfunction()

add_kernels(portable portable portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 avx2 avx2 avx2)
  add_kernels(avx512 avx512 avx512 avx512)
  add_kernels(avx512_vnni avx512 avx512 avx512_vnni)
  add_kernels(avx512_bf16 avx512 avx512_bf16 avx512_vnni)
  add_newer_kernels(__AVXVNNI__ "{vex} vpdpbusd %ymm0, %ymm1, %ymm2" avx_vnni avx2 avx2 avx_vnni)
  add_newer_kernels(__AMX_TILE__ "tilerelease" amx avx512 amx avx512_vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_newer_kernels(__ARM_FEATURE_DOTPROD "sdot v0.4s, v1.16b, v2.16b"
    arm_dotprod portable portable arm_dotprod)
  add_newer_kernels(__ARM_FEATURE_MATMUL_INT8 "smmla v0.4s, v1.16b, v2.16b"
    arm_i8mm portable portable arm_i8mm)
endif()

# With sanitizers, its unrolled kernels would take minutes to compile.
set_source_files_properties(attention.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Debug>:-Og>)
