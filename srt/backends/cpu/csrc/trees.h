// The ops on draft trees. ../../tree_ops.py defines them, and gives their shapes.
#pragma once

#include "tensors.h"

namespace alula {

// A tree for each row of `probs`.
struct Trees {
  int64_t* indices;
  Matrix probs;

  enum Field { kToken, kParent, kDepth, kLabel, kFields };
  int64_t* of(int field, int64_t request) const { return indices + (field * probs.rows + request) * probs.columns; }
};

void merge_trees(Trees first, Trees second, int64_t first_claiming, int64_t forced, Trees out);
void best_nodes(Trees trees, Trees out);
// `parents` and `depths` have a column for the root, and `slots` and `paths` have none.
void node_paths(const int64_t* parents, const int64_t* depths, const int64_t* slots, int64_t requests, int64_t drafts,
                int64_t width, int64_t* paths);

}  // namespace alula
