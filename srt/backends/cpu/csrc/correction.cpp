#include "correction.h"

#include <vector>

#include "kernels.h"
#include "thread_pool.h"

namespace alula {
namespace {

constexpr float kFading = 0.8f, kHighFloor = 1e-2f, kLowFloor = 1e-4f;
constexpr int64_t kBlock = 1024;  // columns of a task

// ln x for a positive normal x, to about one part in 10^7.
Vec log_positive(Vec x) {
  const IntVec exponent = (IntVec)((BitVec)x - 0x3F3504F3) >> 23;  // leaves a mantissa from 1/sqrt(2) to sqrt(2)
  const Vec mantissa = (Vec)((BitVec)x - ((BitVec)exponent << 23));
  const Vec ratio = (mantissa - 1) / (mantissa + 1), square = ratio * ratio;
  Vec series = splat(2.f / 9);
  for (const float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fma(series, square, splat(term));
  return fma(__builtin_convertvector(exponent, Vec), splat(0.693147181f), series * ratio);
}

struct Softmax {
  float peak, total;

  Softmax() = default;
  Softmax(const float* logits, int64_t width) : peak(max_of(logits, width)) {
    Vec mass{};
    for (int64_t i = 0; i < width; i += kLanes) mass += exp_nonpositive(load_upto(logits + i, width - i, -INFINITY) - peak);
    total = reduce_sum(mass);
  }
};

// In place, as `paired_logits`.
void fill_gaps(float* target, float* own, int64_t width) {
  const Softmax of_target(target, width), of_own(own, width);
  const auto filled = [](Vec first, Vec second) {
    const Vec value = first > -INFINITY ? first : second;
    return value > -INFINITY ? value : value == value ? splat(-100) : Vec{};
  };
  const float target_log = std::log(of_target.total), own_log = std::log(of_own.total);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec theirs = load_upto(target + i, width - i) - of_target.peak - target_log;
    const Vec ours = load_upto(own + i, width - i) - of_own.peak - own_log;
    store_upto(target + i, width - i, filled(theirs, ours));
    store_upto(own + i, width - i, filled(ours, theirs));
  }
}

float lift(float prob) { return std::isnan(prob) ? 0 : std::log1p(prob / kHighFloor); }

}  // namespace

void recall(Matrix own_logits, Matrix last_logits, Matrix remembered, const int64_t* rows, const float* factors,
            bool has_gaps, Matrix pairs, Matrix recalled) {
  const int64_t requests = own_logits.rows, width = own_logits.columns;
  std::vector<Softmax> softmaxes(pairs.rows);
  parallel_for(requests, [&](int64_t request) {
    float *target = pairs[2 * request], *own = pairs[2 * request + 1];
    std::copy_n(last_logits[rows[request]], width, target);
    std::copy_n(rows[request] ? own_logits[request] : target, width, own);
    if (has_gaps) fill_gaps(target, own, width);
    softmaxes[2 * request] = {target, width}, softmaxes[2 * request + 1] = {own, width};
  });

  // A task has all requests' part of its columns, since one may take over the row that another had.
  parallel_for(ceil_div(width, kBlock), [&](int64_t block) {
    const int64_t first = block * kBlock, count = std::min(kBlock, width - first);
    thread_local std::vector<float> earlier;
    earlier.resize(pairs.rows * kBlock);
    for (int64_t row = 0; row < pairs.rows; ++row)
      std::copy_n(remembered[2 * rows[requests + row / 2] + row % 2] + first, count, &earlier[row * kBlock]);
    for (int64_t row = 0; row < pairs.rows; ++row) {
      const float *on = factors + row % 2, peak = softmaxes[row].peak, scale = 1 / softmaxes[row].total;
      float* out = recalled[row / 2] + first;
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec logits = load_upto(pairs[row] + first + i, count - i, peak);
        const Vec probs = exp_nonpositive(logits - peak) * scale;
        const Vec sums = fma(load(&earlier[row * kBlock + i]), splat(kFading), probs);
        store_upto(remembered[2 + row] + first + i, count - i, sums);
        Vec total = fma(logits, splat(on[0]), row % 2 ? load_upto(out + i, count - i) : Vec{});
        total = fma(log_positive(probs + kHighFloor), splat(on[2]), total);
        total = fma(log_positive(probs + kLowFloor), splat(on[4]), total);
        total = fma(log_positive(sums + kHighFloor), splat(on[6]), total);
        store_upto(out + i, count - i, fma(log_positive(sums + kLowFloor), splat(on[8]), total));
      }
    }
  });
}

void weigh_rejected(const int64_t* nodes, Followers target, Indices rows, const int64_t* leaves, int64_t num_leaves,
                    Followers own, Rejected out) {
  const int64_t count = own.probs.columns;
  for (int64_t node = 0; node < out.changes.rows; ++node) {
    const int64_t token = nodes[3 * node], depth = nodes[3 * node + 1], row = nodes[3 * node + 2];
    const int64_t first = rows[node / out.nodes] * num_leaves, end = first + num_leaves;
    int64_t leaf = first;
    while (leaf < end && (leaves[2 * leaf] != token || leaves[2 * leaf + 1] != depth)) ++leaf;
    const bool was_expanded = leaf < end;
    if (!was_expanded) leaf = first;

    out.token_ids[node] = depth > 0 ? token : -1;
    int64_t* followers = out.followers + 2 * count * node;
    std::copy_n(own.token_ids + leaf * count, count, std::copy_n(target.token_ids + row * count, count, followers));
    for (int64_t i = 0; i < count; ++i) {
      out.changes[node][i] = lift(target.probs[row][i]);
      out.changes[node][count + i] = was_expanded ? -lift(own.probs[leaf][i]) : 0;
    }
  }
}

void correct_row(const Correction& correction, float* logits, int64_t request, int64_t leaf, int64_t leaves, int64_t token,
                 int64_t depth) {
  const auto& [pairs, by_depth, recalled, rejected, share, noted] = correction;
  const int64_t width = recalled.columns, place = (depth == 1 ? 0 : 1 + (depth - 2) * leaves) + leaf;
  if (noted.first_depth <= depth && place < noted.leaves) {
    const int64_t at = request * noted.leaves + place, count = noted.probs.columns;
    noted.tokens_and_depths[2 * at] = token, noted.tokens_and_depths[2 * at + 1] = depth - 1;
    top_of_row({logits, size_t(width)}, 1, {noted.probs[at], size_t(count)}, noted.followers + at * count);
  }

  const float* const factors = by_depth[std::min(depth, by_depth.rows) - 1];
  for (int64_t i = 0; i < width; i += kLanes) {
    const auto of = [&](const float* from) { return load_upto(from + i, width - i); };
    const Vec change = fma(of(pairs[2 * request + 1]), splat(factors[1]), of(pairs[2 * request]) * factors[0]);
    store_upto(logits + i, width - i, of(logits) + (change + of(recalled[request])));
  }

  const int64_t first = request * rejected.nodes, end = first + rejected.nodes, count = rejected.changes.columns;
  const int64_t alike = std::count(rejected.token_ids + first, rejected.token_ids + end, token);
  for (int64_t node = first; node < end; ++node) {
    if (rejected.token_ids[node] != token) continue;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t column = rejected.followers[node * count + i];
      if (0 <= column && column < width) logits[column] += 1.f / alike * rejected.changes[node][i] * share;
    }
  }
}

void correct_logits(Matrix logits, const Correction& correction, const int64_t* leaf_ids, int64_t depth) {
  const int64_t leaves = logits.rows / correction.recalled.rows;
  parallel_for(logits.rows, [&](int64_t row) {
    correct_row(correction, logits[row], row / leaves, row % leaves, leaves, leaf_ids[row], depth);
  });
}

}  // namespace alula
