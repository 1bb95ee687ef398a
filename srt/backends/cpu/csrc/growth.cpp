#include "growth.h"

#include <numbers>
#include <numeric>

#include "kernels.h"
#include "noise.h"
#include "thread_pool.h"

namespace alula {
namespace {

// As in ../../draft_sampler.py.
constexpr float kScoreTemperature = 0.6f;
constexpr int64_t kNoisyTokens = 64;

struct Guess {
  float score;
  int64_t token;
};

// Moves the `count` greatest to the front, in order. Ties go to the earlier.
template <class T, class Key>
void select(std::vector<T>& items, int64_t count, const Key& key) {
  for (auto next = items.begin(); next < items.begin() + count; ++next) {
    const auto found = std::max_element(next, items.end(), [&](const T& a, const T& b) { return key(a) < key(b); });
    std::rotate(next, found, found + 1);
  }
}

void add_noise(const DraftNoise& given, int64_t request, int64_t index, std::vector<Guess>& guesses) {
  const Noise noise(given.seeds[request], index);
  float peak = -INFINITY, total = 0;
  for (auto& [score, token] : guesses) {
    const int64_t id = given.target_ids.empty() ? token : given.target_ids[token];
    const float drawn = id < 0 ? std::numbers::egamma_v<float> : Noise::gumbel(noise.bits(uint32_t(id)));
    score = std::log(score + 1e-38f) + drawn * given.temperatures[request] / kScoreTemperature;
    peak = std::max(peak, score);
  }
  for (Guess& guess : guesses) total += guess.score = std::exp(guess.score - peak);
  for (Guess& guess : guesses) guess.score /= total;
}

struct Leaf {
  int64_t column, token;
  int64_t row;  // of the pass that gives its logits
};

class Grower {
 public:
  Grower(const GrowthPlan& plan, Trees trees, std::vector<Leaf> roots)
      : plan_(plan), trees_(trees), requests_(trees.probs.rows), leaves_(std::move(roots)) {}

  void add_children(Matrix logits, int64_t depth) {
    const int64_t each = leaves_.size() / requests_;
    first_ = std::exchange(end_, end_ + each * plan_.topk);
    parallel_for(leaves_.size(), [&](int64_t row) {
      const int64_t request = row / each, leaf = row % each, parent = leaves_[row].column;
      if (plan_.correction) correct_row(*plan_.correction, logits[row], request, leaf, each, leaves_[row].token, depth);
      int64_t column = first_ + leaf * plan_.topk;
      for (const auto& [guessed, token] : guess({logits[row], size_t(logits.columns)}, request, depth)) {
        const float score = std::isnan(guessed) ? 0 : guessed;
        const int64_t band = std::lower_bound(plan_.bounds.begin(), plan_.bounds.end(), score) - plan_.bounds.begin();
        const float prob = plan_.band_probs ? plan_.band_probs[request * (plan_.bounds.size() + 1) + band] : score;
        trees_.of(Trees::kToken, request)[column] = token;
        trees_.of(Trees::kParent, request)[column] = parent;
        trees_.of(Trees::kDepth, request)[column] = depth;
        trees_.of(Trees::kLabel, request)[column] = band;
        trees_.probs[request][column++] = prob * trees_.probs[request][parent];
      }
    });
  }

  void choose_leaves() {
    const int64_t topk = plan_.topk, each = leaves_.size() / requests_;
    parents_.clear();
    std::vector<Leaf> chosen;
    std::vector<int64_t> order(end_ - first_);
    for (int64_t request = 0; request < requests_; ++request) {
      std::iota(order.begin(), order.end(), first_);
      select(order, topk, [&](int64_t column) { return trees_.probs[request][column]; });
      for (const int64_t column : std::span(order).first(topk)) {
        const int64_t token = std::min(trees_.of(Trees::kToken, request)[column], plan_.max_token_id);
        chosen.push_back({column, token, int64_t(chosen.size())});
        parents_.push_back(leaves_[request * each + (column - first_) / topk].row);
      }
    }
    leaves_ = std::move(chosen);
  }

  bool goes_on() const {
    if (!plan_.stop) return true;
    const auto& [probs, counts, min_prob, min_gain] = *plan_.stop;
    float gain = 0;
    for (const Leaf& leaf : leaves_)
      for (size_t band = 0; band < probs.size(); ++band)
        gain += std::max(trees_.probs[leaf.row / plan_.topk][leaf.column] * probs[band] - min_prob, 0.f) * counts[band];
    return gain > min_gain;
  }

  // The pass over the leaves, which are at this depth.
  void run(const RecordedLevel& level, int64_t depth) const {
    const int64_t topk = plan_.topk, width = level.path_width;
    const std::vector<int64_t> paths(level.paths, level.paths + leaves_.size() * width);
    for (const auto& [column, token, row] : leaves_) {
      const int64_t at = (row / topk * (plan_.steps - 1) + depth - 1) * topk + row % topk;
      level.token_ids[row] = token;
      if (depth > 1) std::copy_n(&paths[parents_[row] * width], depth - 1, level.paths + row * width);
      level.slots[row] = level.paths[row * width + depth - 1] = plan_.slots[at];
      for (int64_t* positions : level.positions) ++positions[row];
      if (level.input_rows) level.input_rows[row] = level.all_input_rows[at];
      if (const auto& it = level.features)
        std::copy_n((depth == 1 ? it->of_roots : it->outputs)[parents_[row]], it->inputs.columns, it->inputs[row]);
    }
    level.replay();
  }

 private:
  std::vector<Guess> guess(std::span<const float> logits, int64_t request, int64_t depth) const {
    const int64_t count = plan_.noise ? std::max(std::min<int64_t>(kNoisyTokens, logits.size()), plan_.topk) : plan_.topk;
    std::vector<float> probs(count);
    std::vector<int64_t> columns(count);
    top_of_row(logits, kScoreTemperature, probs, columns.data());
    std::vector<Guess> guesses;
    for (int64_t i = 0; i < count; ++i) guesses.push_back({probs[i], plan_.token_map.empty() ? columns[i] : plan_.token_map[columns[i]]});
    if (plan_.noise) {
      add_noise(*plan_.noise, request, plan_.noise->indices[request * plan_.steps + depth - 1], guesses);
      select(guesses, plan_.topk, [](const Guess& guess) { return guess.score; });
    }
    guesses.resize(plan_.topk);
    return guesses;
  }

  const GrowthPlan& plan_;
  const Trees trees_;
  const int64_t requests_;
  std::vector<Leaf> leaves_;      // of one request after another
  std::vector<int64_t> parents_;  // for each, its parent's row
  int64_t first_ = 0, end_ = 1;   // the columns of the last children
};

}  // namespace

int64_t grow_trees(const GrowthPlan& plan, Matrix logits, const int64_t* root_ids, const RecordedLevel* level, Trees trees) {
  std::vector<Leaf> roots;
  for (int64_t request = 0; request < logits.rows; ++request) {
    roots.push_back({0, root_ids[request], level && level->features ? level->features->root_rows[request] : request});
    trees.probs[request][0] = 1;
    for (int field = 0; field < Trees::kFields; ++field) trees.of(field, request)[0] = 0;
  }
  Grower grower(plan, trees, std::move(roots));
  for (int64_t depth = 1;; ++depth, logits = level->logits) {
    grower.add_children(logits, depth);
    if (depth == plan.steps) return depth;
    grower.choose_leaves();
    if (!grower.goes_on()) return depth;
    grower.run(*level, depth);
  }
}

}  // namespace alula
