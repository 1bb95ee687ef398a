cmake_minimum_required(VERSION 3.18)
project(alula_cpu_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# One module an instruction set, so that the linker cannot hand AVX-512 code to an AVX2 caller.
function(add_kernels isa)
  nanobind_add_module(_${isa} NOMINSIZE NB_DOMAIN alula_${isa}
    drafting.cpp draft_bindings.cpp
    attention.cpp bindings.cpp codes.cpp experts.cpp fp8_tiles.cpp gated_delta.cpp integer_tiles.cpp
    linear.cpp mixed.cpp quantized.cpp quantizers.cpp rowwise.cpp sampling.cpp thread_pool.cpp
    weight_bindings.cpp)
  # The compiler must not fuse or reorder sums: their order is what makes rows invariant.
  target_compile_options(_${isa} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  target_compile_definitions(_${isa} PRIVATE MODULE_NAME=_${isa})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION srt/backends/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  add_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
endif()
