// The ops of drafting. They run at once and never on a tape, so indices are checked here too.
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "growth.h"

namespace alula {
namespace {

// Of three axes, as rows of the last.
Matrix rows_of(const Array& array, int64_t first, int64_t second, int64_t columns, const char* name) {
  float* data = data_of<float>(array, {first, second, columns}, name);
  return {data, int64_t(array.shape(0) * array.shape(1)), int64_t(array.shape(2))};
}

Followers followers_of(const Array& probs, const Array& token_ids, int64_t rows, int64_t count) {
  const Matrix own = matrix(probs, rows, count, "probs");
  return {own, data_of<int64_t>(token_ids, {own.rows, own.columns}, "token_ids")};
}

Rejected rejected_of(const Array& token_ids, const Array& followers, const Array& changes, int64_t requests) {
  const Matrix own = rows_of(changes, requests, kAny, kAny, "changes");
  const int64_t nodes = changes.shape(1);
  return {nodes, data_of<int64_t>(token_ids, {requests, nodes}, "token_ids"),
          data_of<int64_t>(followers, {requests, nodes, own.columns}, "followers"), own};
}

using OptionalArray = std::optional<Array>;

// The named tuples of ../../correction_ops.py and ../../growth_ops.py.
using TreesTuple = std::tuple<Array, Array>;
using NotedTuple = std::tuple<int64_t, Array, std::tuple<Array, Array>>;
using CorrectionTuple = std::tuple<Array, Array, Array, std::tuple<Array, Array, Array>, Array, NotedTuple>;
using NoiseTuple = std::tuple<Array, Array, Array>;
using StopTuple = std::tuple<Array, Array, float, float>;
using PlanTuple = std::tuple<int64_t, int64_t, Array, Array, OptionalArray, OptionalArray, OptionalArray, int64_t,
                             std::optional<CorrectionTuple>, std::optional<NoiseTuple>, std::optional<StopTuple>>;
using LevelTuple = std::tuple<const Tape*, Array, Array, Array, std::vector<Array>, std::optional<std::tuple<Array, Array>>,
                              std::optional<std::tuple<Array, Array, Array, Array>>, Array>;

std::span<const float> floats(const Array& array, const char* name) { return {data_of<float>(array, {kAny}, name), array.size()}; }

Trees trees_of(const TreesTuple& given, int64_t requests, int64_t size) {
  const Matrix probs = matrix(std::get<1>(given), requests, size, "the trees' probs");
  require(probs.columns > 0, "a tree must have a root");
  return {data_of<int64_t>(std::get<0>(given), {Trees::kFields, probs.rows, probs.columns}, "the trees' indices"), probs};
}

Correction correction_of(const CorrectionTuple& given, int64_t requests, int64_t width) {
  const auto& [pairs, factors, recalled, rejected, share, noted] = given;
  const auto& [first_depth, leaves, followers] = noted;
  const Matrix sums = matrix(recalled, requests, width, "recalled"), by_depth = matrix(factors, kAny, 2, "factors");
  const Matrix probs = rows_of(std::get<0>(followers), sums.rows, kAny, kAny, "the followers' probs");
  require(sums.rows > 0 && by_depth.rows > 0, "there must be a request, and factors");
  require(0 < probs.columns && probs.columns <= sums.columns, "the followers must be from one to all tokens");
  const int64_t room = probs.rows / sums.rows;
  return {rows_of(pairs, sums.rows, 2, sums.columns, "pairs"), by_depth, sums,
          rejected_of(std::get<0>(rejected), std::get<1>(rejected), std::get<2>(rejected), sums.rows),
          *data_of<float>(share, {1}, "share"),
          {first_depth, room, data_of<int64_t>(leaves, {sums.rows, room, 2}, "leaves"),
           data_of<int64_t>(std::get<1>(followers), {sums.rows, room, probs.columns}, "the followers' ids"), probs}};
}

GrowthPlan plan_of(const PlanTuple& given, Matrix logits) {
  const auto& [steps, topk, slots, bounds, band_probs, token_map, noise_ids, max_token_id, correction, noise, stop] = given;
  const int64_t requests = logits.rows, width = logits.columns, bands = bounds.size() + 1;
  require(requests > 0 && 0 < steps && steps <= kMaxSize && 0 < topk && topk <= width, "there must be a request, a step and children");
  require(!token_map || !noise_ids, "a draft with another tokenizer has no token map");
  GrowthPlan plan{steps, topk, data_of<int64_t>(slots, {requests, (steps - 1) * topk}, "slots"), floats(bounds, "bounds"),
                  band_probs ? matrix(*band_probs, requests, bands, "band_probs").data : nullptr,
                  token_map ? indices(*token_map, {width}, "token_map") : Indices{}, max_token_id, {}, {}, {}};
  if (correction) plan.correction = correction_of(*correction, requests, width);
  if (noise) {
    const auto& [temperatures, seeds, places] = *noise;
    plan.noise = {data_of<float>(temperatures, {requests}, "temperatures"), data_of<int64_t>(seeds, {requests, 1}, "seeds"),
                  data_of<int64_t>(places, {requests, steps}, "the noise's indices"),
                  noise_ids ? indices(*noise_ids, {width}, "noise_ids") : Indices{}};
  }
  if (stop) {
    const auto& [probs, counts, min_prob, min_gain] = *stop;
    plan.stop = {floats(probs, "probs"), data_of<float>(counts, {int64_t(probs.size())}, "counts"), min_prob, min_gain};
  }
  return plan;
}

RecordedLevel level_of(const LevelTuple& given, const GrowthPlan& plan, Matrix root_logits) {
  const auto& [tape, token_ids, slots, paths, positions, input_rows, features, logits] = given;
  const int64_t requests = root_logits.rows, rows = requests * plan.topk;
  const auto by_row = [&](const Array& array, const char* name) { return data_of<int64_t>(array, {rows}, name); };
  int64_t* const path_slots = data_of<int64_t>(paths, {rows, kAny}, "paths");
  require(tape && int64_t(paths.shape(1)) >= plan.steps - 1, "there must be a tape, whose paths reach the last leaves");
  RecordedLevel level{[tape = tape] { tape->replay(); }, by_row(token_ids, "token_ids"), by_row(slots, "slots"), path_slots,
                      int64_t(paths.shape(1)), {}, nullptr, nullptr, {}, matrix(logits, rows, root_logits.columns, "logits")};
  for (const Array& each : positions) level.positions.push_back(by_row(each, "positions"));
  if (input_rows) {
    level.all_input_rows = data_of<int64_t>(std::get<0>(*input_rows), {requests, (plan.steps - 1) * plan.topk}, "all input rows");
    level.input_rows = by_row(std::get<1>(*input_rows), "input_rows");
  }
  if (features) {
    const auto& [of_roots, root_rows, inputs, outputs] = *features;
    const Matrix roots = matrix(of_roots, kAny, kAny, "the roots' features");
    level.features = {roots, indices(root_rows, {requests}, "root_rows"), matrix(inputs, rows, roots.columns, "the input features"),
                      matrix(outputs, rows, roots.columns, "the output features")};
    check_indices(level.features->root_rows, roots.rows, "a root's row");
  }
  return level;
}

}  // namespace

void bind_drafting(nb::module_& module) {
  module.def("recall", [](Array own_logits, Array last_logits, Array remembered, Array rows, Array factors,
                          bool has_gaps, Array pairs, Array recalled) {
    const Matrix own = matrix(own_logits, kAny, kAny, "own_logits"), last = matrix(last_logits, kAny, kAny, "last_logits");
    require(own.rows < last.rows && own.columns <= last.columns, "last_logits must have room for all requests");
    const Indices at = indices(rows, {2, own.rows}, "rows");
    check_indices(at, last.rows, "row");
    recall(own, last, rows_of(remembered, last.rows, 2, last.columns, "remembered"), at.data(),
           data_of<float>(factors, {5, 2}, "factors"), has_gaps, rows_of(pairs, own.rows, 2, own.columns, "pairs"),
           matrix(recalled, own.rows, own.columns, "recalled"));
  });

  module.def("weigh_rejected", [](Array nodes, Array target_probs, Array target_ids, Array rows, Array leaves,
                                  Array own_probs, Array own_ids, Array token_ids, Array followers, Array changes) {
    const Followers target = followers_of(target_probs, target_ids, kAny, kAny);
    const Matrix probs = rows_of(own_probs, kAny, kAny, target.probs.columns, "own_probs");
    const int64_t owners = own_probs.shape(0), num_leaves = own_probs.shape(1);
    const Indices at = indices(rows, {kAny}, "rows");
    const Rejected out = rejected_of(token_ids, followers, changes, at.size());
    const Indices given = indices(nodes, {int64_t(at.size()), out.nodes, 3}, "nodes");
    require(num_leaves > 0 && out.changes.columns == 2 * probs.columns, "a node must have both models' followers");
    check_indices(at, owners, "row");
    for (size_t i = 2; i < given.size(); i += 3)
      check_indices(given.subspan(i, 1), target.probs.rows, "a node's row");
    weigh_rejected(given.data(), target, at, data_of<int64_t>(leaves, {owners, num_leaves, 2}, "leaves"), num_leaves,
                   {probs, data_of<int64_t>(own_ids, {owners, num_leaves, probs.columns}, "own_ids")}, out);
  });

  module.def("correct_logits", [](Array logits, const CorrectionTuple& given, Array leaf_ids, int64_t depth) {
    const Correction correction = correction_of(given, kAny, kAny);
    const Indices leaves = indices(leaf_ids, {correction.recalled.rows, kAny}, "leaf_ids");
    require(0 < depth && depth <= kMaxSize, "depths start at 1");
    correct_logits(matrix(logits, leaves.size(), correction.recalled.columns, "logits"), correction, leaves.data(), depth);
  });

  module.def("grow_trees", [](const PlanTuple& given, Array logits, Array root_ids, const std::optional<LevelTuple>& recorded,
                              const TreesTuple& out) {
    const Matrix roots = matrix(logits, kAny, kAny, "the roots' logits");
    const GrowthPlan plan = plan_of(given, roots);
    require(recorded || plan.steps == 1, "further steps need a recorded level");
    const auto level = recorded ? std::optional(level_of(*recorded, plan, roots)) : std::nullopt;
    const int64_t* const ids = data_of<int64_t>(root_ids, {roots.rows, 1}, "root_ids");
    const Trees trees = trees_of(out, roots.rows, 1 + plan.topk + (plan.steps - 1) * plan.topk * plan.topk);
    nb::gil_scoped_release unlocked;
    return grow_trees(plan, roots, ids, level ? &*level : nullptr, trees);
  }, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());

  module.def("merge_trees", [](const TreesTuple& first, const TreesTuple& second, int64_t first_claiming, int64_t forced,
                               const TreesTuple& out) {
    const Trees own = trees_of(first, kAny, kAny), other = trees_of(second, own.probs.rows, kAny);
    merge_trees(own, other, first_claiming, forced, trees_of(out, own.probs.rows, own.probs.columns + other.probs.columns - 1));
  });

  module.def("best_nodes", [](const TreesTuple& trees, const TreesTuple& out) {
    const Trees whole = trees_of(trees, kAny, kAny), best = trees_of(out, whole.probs.rows, kAny);
    require(best.probs.columns <= whole.probs.columns, "the trees have too few nodes");
    best_nodes(whole, best);
  });

  module.def("node_paths", [](Array tree_indices, Array slots, Array paths) {
    const int64_t* const own = data_of<int64_t>(slots, {kAny, kAny}, "slots");
    const int64_t requests = slots.shape(0), drafts = slots.shape(1), field = requests * (1 + drafts);
    const int64_t* const fields = data_of<int64_t>(tree_indices, {Trees::kFields, requests, 1 + drafts}, "the trees' indices");
    int64_t* const out = data_of<int64_t>(paths, {requests, drafts, kAny}, "paths");
    node_paths(fields + Trees::kParent * field, fields + Trees::kDepth * field, own, requests, drafts, paths.shape(2), out);
  });
}

}  // namespace alula
