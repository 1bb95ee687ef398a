// One instruction set's module. All else that it binds is shared with the other sets of its width.
#include "bindings.h"
#include "instruction_sets.h"

#if defined(__AMX_TILE__)
#include "amx.h"
#endif

// One more level, so that MODULE_NAME is expanded before it is pasted.
#define DEFINE_MODULE(name) NB_MODULE(name, module)

DEFINE_MODULE(MODULE_NAME) {
#if defined(__AMX_TILE__)
  alula::require(alula::amx::request(), "the operating system does not allow AMX");
#endif
  module.def("supported_instruction_sets", alula::supported_instruction_sets);
  alula::bind(module);
}
