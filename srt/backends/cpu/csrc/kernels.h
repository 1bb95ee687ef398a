// The ops of ../../reference.py, on float32 activations. bindings.cpp has checked the shapes.
// Indices are checked here, since a replay brings new ones.
//
// Every sum runs in an order that depends on the model's shape and on key positions alone.
#pragma once

#include "kv_cache.h"
#include "tensors.h"
#include "weights.h"

namespace alula {

// See ../../activation.py.
enum class Activation { kSilu, kGelu, kClampedSwiglu };

// See ../../expert_variant.py. Each may be null.
struct ExpertVariant {
  Activation activation;
  const float *gate_up_bias, *down_bias, *scales;
};

// See ../../layout.py.
struct TreeLayout {
  Indices positions, branch_slots, row_starts, trunk_starts, trunk_slots;
  int64_t branch_width, window;

  size_t requests() const { return row_starts.size() - 1; }
  Indices branch(int64_t row) const { return branch_slots.subspan(row * branch_width, branch_width); }
  Indices trunk(size_t request) const {
    return trunk_slots.subspan(trunk_starts[request], trunk_starts[request + 1] - trunk_starts[request]);
  }
};

inline void check_starts(Indices starts, int64_t total, const char* name) {
  check_indices(starts, total + 1, name);
  if (starts[0] != 0 || !std::is_sorted(starts.begin(), starts.end()))
    throw std::invalid_argument(std::string(name) + "s must rise from 0");
}

// All but the slots, whose limit is a cache's.
inline void check_layout(const TreeLayout& layout) {
  check_starts(layout.row_starts, layout.positions.size(), "row start");
  check_starts(layout.trunk_starts, layout.trunk_slots.size(), "trunk start");
  for (size_t request = 0; request < layout.requests(); ++request) {
    const int64_t first = layout.row_starts[request], rows = layout.row_starts[request + 1] - first;
    check_indices(layout.positions.subspan(first, rows), layout.trunk(request).size() + layout.branch_width, "position");
  }
}

constexpr int64_t kEmptyState = 0, kNotKept = 0;

struct StateLayout {
  Indices slots, lengths, saves, input_rows;
};

constexpr int kMaxTaps = 8;

// See ../../gated_delta.py.
struct GatedDeltaWeights {
  Matrix taps;
  const float *decay, *dt_bias, *norm;
};

struct GatedDeltaCache {
  float *matrices, *windows;
  int64_t states, key_heads, value_heads, key_size, value_size;
  Matrix inputs;
  std::span<int64_t> input_rows;
};

void experts(Matrix x, Matrix scores, const Experts& gate_up, const Experts& down, int64_t top_k, bool rescale,
             const ExpertVariant& variant, Matrix out);

void add(Matrix x, Matrix y, Matrix out);
void add_bias(Matrix x, const float* bias, Matrix out);
void scale(Matrix x, float factor, Matrix out);
void take_rows(Matrix x, Indices rows, Matrix out);
void rms_norm(Matrix x, const float* weight, float eps, Matrix out);
void add_rms_norm(Matrix x, Matrix residual, const float* weight, float eps, Matrix total, Matrix out);
void norm_heads(Matrix qkv, const float* query_weight, const float* key_weight, int64_t head_size, int64_t kv_heads,
                float eps, bool norms_values, Matrix out);
void gate_row(const float* gates, const float* x, int64_t width, Activation activation, float* out);
void glu(Matrix gate_up, Activation activation, Matrix out);
void gelu_mul(Matrix x, Matrix gates, Matrix out);
void soft_cap(Matrix logits, float cap, Matrix out);
void sigmoid_mul(Matrix x, Matrix gates, Matrix out);
void split_gates(Matrix qkv, int64_t head_size, Matrix gates, Matrix out);
void block_conv(Matrix x, Matrix base, Matrix taps, int64_t first_tap, int64_t groups, int64_t block, Matrix out);
void rope(Matrix queries, Matrix rotations, Indices positions, int64_t head_size, Matrix out);
void rope_store(Matrix qkv, Matrix rotations, Indices positions, Indices slots, const KvCache& cache,
                Matrix queries);

void attend(Matrix queries, const KvCache& cache, const TreeLayout& layout, const float* sinks, Matrix out);
void gated_delta(Matrix qkvz, Matrix ba, const GatedDeltaWeights& weights, float eps, const GatedDeltaCache& cache,
                 const TreeLayout& layout, Indices slots, const StateLayout& states, Matrix out);

void top_of_row(std::span<const float> logits, float temperature, std::span<float> probs, int64_t* token_ids);
void top_tokens(Matrix logits, float temperature, Matrix probs, int64_t* token_ids);
void best_token(Matrix logits, int64_t* token_ids);
void sample(Matrix logits, Matrix filters, const int64_t* counters, int64_t* token_ids);

}  // namespace alula
