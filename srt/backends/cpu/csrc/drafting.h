// The ops between a draft's passes. ../../draft_ops.py defines them, and gives their shapes.
#pragma once

#include "tensors.h"

namespace alula {

struct Followers {
  Matrix probs;  // a row for each node
  const int64_t* token_ids;
};

struct Rejected {
  int64_t nodes;  // of each request
  int64_t *token_ids, *followers;
  Matrix changes;  // a row for each node
};

struct Candidates {
  int64_t* indices;
  Matrix probs;

  enum Field { kToken, kParent, kDepth, kBand };
  int64_t* of(Field field, int64_t request) const { return indices + (field * probs.rows + request) * probs.columns; }
};

// `remembered` and `pairs` have two rows for each of their owners.
void recall(Matrix own_logits, Matrix last_logits, Matrix remembered, const int64_t* rows, const float* factors,
            bool has_gaps, Matrix pairs, Matrix recalled);
void weigh_rejected(const int64_t* nodes, Followers target, Indices rows, const int64_t* leaves, int64_t num_leaves,
                    Followers own, Rejected out);
void correct_logits(Matrix logits, Matrix pairs, const float* factors, Matrix recalled, Rejected rejected,
                    const int64_t* leaf_ids, float share);

void add_children(Candidates tree, int64_t first, const int64_t* parents, Followers children,
                  std::span<const float> bounds, const float* band_probs);
// `paths` are [requests, leaves, width], and `slots` those of this depth, with `slot_stride` between requests.
void choose_leaves(Candidates tree, int64_t first, const int64_t* paths, int64_t leaves, int64_t width,
                   const int64_t* slots, int64_t slot_stride, int64_t depth, int64_t* indices, Matrix probs,
                   int64_t* new_paths);

}  // namespace alula
