# A CMAKE_PROJECT_INCLUDE. It has the kernels built on emulated instructions.
set_source_files_properties(integer_tiles.cpp linear.cpp module.cpp peaks.cpp
  PROPERTIES COMPILE_OPTIONS "-include;${CMAKE_CURRENT_LIST_DIR}/x86.h")
