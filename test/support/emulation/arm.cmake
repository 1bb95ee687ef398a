# A CMAKE_PROJECT_INCLUDE for a cross compiler. Each set's products become a program, which needs no
# Python for Arm.
set(CMAKE_SYSTEM_PROCESSOR aarch64)

add_library(program OBJECT ${CMAKE_CURRENT_LIST_DIR}/products.cpp
  codes.cpp fp8_tiles.cpp quantized.cpp thread_pool.cpp)
target_compile_features(program PRIVATE cxx_std_20)
target_compile_options(program PRIVATE -O1 -ffp-contract=off)
target_include_directories(program PRIVATE ${PROJECT_SOURCE_DIR})

foreach(isa portable arm_dotprod arm_i8mm)
  add_executable(products_${isa})
  target_link_libraries(products_${isa} PRIVATE program ${isa}_integers portable_detection -static -pthread)
endforeach()
