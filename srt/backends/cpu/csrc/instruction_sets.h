// What this CPU and its operating system allow. Built for the oldest CPUs.
#pragma once

#include <string>
#include <vector>

namespace alula {

// Fastest first, whether or not the compiler could build them.
std::vector<std::string> supported_instruction_sets();

// Linux ends a process that uses AMX's tiles without having asked. It refuses if a thread has a signal
// stack that is too small to save them in, and from then on refuses such a stack instead.
bool request_tile_registers();

}  // namespace alula
