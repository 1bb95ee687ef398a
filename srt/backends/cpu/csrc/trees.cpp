#include "trees.h"

#include <numeric>
#include <vector>

namespace alula {
namespace {

constexpr float kAbsent = -1, kOverruled = 0.3f;

// One request's tree.
struct Tree {
  int64_t size, *tokens, *parents, *depths, *labels;
  float* probs;

  Tree(Trees trees, int64_t request)
      : size(trees.probs.columns), tokens(trees.of(Trees::kToken, request)), parents(trees.of(Trees::kParent, request)),
        depths(trees.of(Trees::kDepth, request)), labels(trees.of(Trees::kLabel, request)), probs(trees.probs[request]) {}

  float given_parent(int64_t node) const {
    return probs[node] > 0 ? std::min(probs[node] / std::max(probs[parents[node]], 0.f), 1.f) : 0;
  }

  void set(int64_t column, const Tree& from, int64_t node, int64_t parent) const {
    tokens[column] = from.tokens[node], parents[column] = parent, depths[column] = from.depths[node];
    labels[column] = from.labels[node], probs[column] = from.probs[node];
  }
};

void check_parents(Trees trees) {
  check_indices({trees.of(Trees::kParent, 0), size_t(trees.probs.rows * trees.probs.columns)}, trees.probs.columns, "parent");
}

void merge(const Tree& first, const Tree& second, int64_t first_claiming, int64_t forced, const Tree& out) {
  // Each by column of `out`: the probability given the parent, and what grammars force below it.
  std::vector<float> steps(out.size), forced_below(out.size);
  std::vector<bool> has_children(out.size);
  for (int64_t node = 0; node < first.size; ++node) {
    out.set(node, first, node, first.parents[node]);
    steps[node] = first.given_parent(node);
    if (node && first.probs[node] >= 0) has_children[first.parents[node]] = true;
  }

  std::vector<int64_t> columns(second.size);
  for (int64_t node = 1; node < second.size; ++node) {
    const int64_t own = first.size + node - 1, parent = columns[second.parents[node]];
    const auto is_twin = [&](int64_t other) {
      return first.tokens[other] == second.tokens[node] && first.parents[other] == parent && first.depths[other] > 0 &&
             first.probs[other] >= 0 && second.depths[node] > 0;
    };
    int64_t twin = 1;
    while (twin < first.size && !is_twin(twin)) ++twin;
    columns[node] = twin < first.size ? twin : own;
    out.set(own, second, node, parent);
    if (twin < first.size) {
      out.probs[own] = kAbsent, out.labels[own] = 0;
      if (second.labels[node] >= first_claiming) out.labels[twin] = std::max(out.labels[twin], second.labels[node]);
    }
    if (second.labels[node] == forced) forced_below[parent] += second.given_parent(node);
  }

  for (int64_t node = 1; node < first.size; ++node) steps[node] *= 1 - forced_below[first.parents[node]];
  for (int64_t node = 1; node < second.size; ++node) {
    const int64_t column = columns[node];
    float step = second.given_parent(node);
    if (second.labels[node] == forced) steps[column] += step;
    else if (column >= first.size && has_children[out.parents[column]]) step *= kOverruled;
    steps[column] = std::max(steps[column], step);
  }
  steps[0] = 1;
  for (int64_t column = 0; column < out.size; ++column) {  // from here on, of the whole path
    steps[column] = std::clamp(steps[column], 0.f, 1.f) * steps[out.parents[column]];
    out.probs[column] = out.probs[column] >= 0 ? steps[column] : kAbsent;
  }
}

}  // namespace

void merge_trees(Trees first, Trees second, int64_t first_claiming, int64_t forced, Trees out) {
  check_parents(first), check_parents(second);
  for (int64_t request = 0; request < out.probs.rows; ++request)
    merge({first, request}, {second, request}, first_claiming, forced, {out, request});
}

void best_nodes(Trees trees, Trees out) {
  check_parents(trees);
  std::vector<int64_t> order(trees.probs.columns), columns(order.size());
  for (int64_t request = 0; request < out.probs.rows; ++request) {
    const Tree whole(trees, request), best(out, request);
    const auto rank = [&](int64_t node) { return std::isnan(whole.probs[node]) ? INFINITY : whole.probs[node]; };
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return rank(a) > rank(b); });
    for (int64_t column = 0; column < whole.size; ++column) columns[order[column]] = column < best.size ? column : 0;
    for (int64_t column = 0; column < best.size; ++column) best.set(column, whole, order[column], columns[whole.parents[order[column]]]);
  }
}

void node_paths(const int64_t* parents, const int64_t* depths, const int64_t* slots, int64_t requests, int64_t drafts,
                int64_t width, int64_t* paths) {
  const size_t nodes = requests * (1 + drafts);
  check_indices({parents, nodes}, 1 + drafts, "parent");
  check_indices({depths, nodes}, 1 + width, "depth");
  std::fill_n(paths, requests * drafts * width, 0);
  for (; requests > 0; --requests, parents += 1 + drafts, depths += 1 + drafts, slots += drafts)
    for (int64_t draft = 1; draft <= drafts; ++draft, paths += width)
      for (int64_t node = draft, depth = depths[draft]; node > 0 && depth > 0; node = parents[node]) paths[--depth] = slots[node - 1];
}

}  // namespace alula
