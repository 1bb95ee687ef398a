// Correcting a draft's logits. ../../correction_ops.py defines these ops, and gives their shapes.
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

struct Noted {
  int64_t first_depth, leaves;  // the last for each request
  int64_t *tokens_and_depths, *followers;
  Matrix probs;  // a row for each leaf
};

struct Correction {
  Matrix pairs, factors, recalled;
  Rejected rejected;
  float share;
  Noted noted;
};

// `remembered` and `pairs` have two rows for each of their owners.
void recall(Matrix own_logits, Matrix last_logits, Matrix remembered, const int64_t* rows, const float* factors,
            bool has_gaps, Matrix pairs, Matrix recalled);
void weigh_rejected(const int64_t* nodes, Followers target, Indices rows, const int64_t* leaves, int64_t num_leaves,
                    Followers own, Rejected out);
void correct_logits(Matrix logits, const Correction& correction, const int64_t* leaf_ids, int64_t depth);
// One of its rows: that of a request's leaf, which holds `token`.
void correct_row(const Correction& correction, float* logits, int64_t request, int64_t leaf, int64_t leaves, int64_t token,
                 int64_t depth);

}  // namespace alula
