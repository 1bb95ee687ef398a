// Growing a draft's trees, its passes included. ../../growth_ops.py defines that, and gives the shapes.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "correction.h"
#include "trees.h"

namespace alula {

struct DraftNoise {
  const float* temperatures;
  const int64_t *seeds, *indices;
  Indices target_ids;  // empty with the target's own tokenizer
};

struct StopRule {
  std::span<const float> probs;
  const float* counts;
  float min_prob, min_gain;
};

struct GrowthPlan {
  int64_t steps, topk;
  const int64_t* slots;
  std::span<const float> bounds;
  const float* band_probs;  // may be null
  Indices token_map;        // may be empty
  int64_t max_token_id;
  std::optional<Correction> correction;
  std::optional<DraftNoise> noise;
  std::optional<StopRule> stop;
};

struct CarriedFeatures {
  Matrix of_roots;
  Indices root_rows;
  Matrix inputs, outputs;
};

struct RecordedLevel {
  std::function<void()> replay;
  int64_t *token_ids, *slots, *paths;
  int64_t path_width;
  std::vector<int64_t*> positions;
  const int64_t* all_input_rows;  // may be null, like the next
  int64_t* input_rows;
  std::optional<CarriedFeatures> features;
  Matrix logits;
};

// Returns the depth that the trees reach. `level` may be null if the plan has one step.
int64_t grow_trees(const GrowthPlan& plan, Matrix root_logits, const int64_t* root_ids, const RecordedLevel* level, Trees trees);

}  // namespace alula
