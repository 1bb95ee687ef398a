// The ops of drafting.h. They run at once and never on a tape, so indices are checked here too.
#include "bindings.h"
#include "drafting.h"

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

Candidates candidates_of(const Array& indices, const Array& probs) {
  const Matrix own = matrix(probs, kAny, kAny, "the tree's probs");
  return {data_of<int64_t>(indices, {4, own.rows, own.columns}, "the tree's indices"), own};
}

void require_room(Candidates tree, int64_t first, int64_t count) {
  require(0 < first && first <= tree.probs.columns - count, "the children must lie within the tree");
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

  module.def("correct_logits", [](Array logits, Array pairs, Array factors, Array recalled, Array token_ids,
                                  Array followers, Array changes, Array leaf_ids, Array share) {
    const Matrix sums = matrix(recalled, kAny, kAny, "recalled");
    require(sums.rows > 0, "there must be a request");
    const Indices leaves = indices(leaf_ids, {sums.rows, kAny}, "leaf_ids");
    correct_logits(matrix(logits, leaves.size(), sums.columns, "logits"), rows_of(pairs, sums.rows, 2, sums.columns, "pairs"),
                   data_of<float>(factors, {2}, "factors"), sums, rejected_of(token_ids, followers, changes, sums.rows),
                   leaves.data(), *data_of<float>(share, {1}, "share"));
  });

  module.def("add_children", [](Array tree_indices, Array tree_probs, int64_t first, Array parents, Array scores,
                                Array token_ids, Array bounds, std::optional<Array> band_probs) {
    const Candidates tree = candidates_of(tree_indices, tree_probs);
    require(tree.probs.rows > 0, "there must be a request");
    const Indices leaves = indices(parents, {tree.probs.rows, kAny}, "parents");
    const Followers children = followers_of(scores, token_ids, leaves.size(), kAny);
    require_room(tree, first, parents.shape(1) * children.probs.columns);
    check_indices(leaves, first, "parent");
    const std::span<const float> limits(data_of<float>(bounds, {kAny}, "bounds"), bounds.size());
    add_children(tree, first, leaves.data(), children, limits,
                 band_probs ? matrix(*band_probs, tree.probs.rows, limits.size() + 1, "band_probs").data : nullptr);
  }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());

  module.def("choose_leaves", [](Array tree_indices, Array tree_probs, int64_t first, Array paths, Array slots,
                                 int64_t depth, Array leaf_indices, Array leaf_probs, Array new_paths) {
    const Candidates tree = candidates_of(tree_indices, tree_probs);
    const Matrix probs = matrix(leaf_probs, tree.probs.rows, kAny, "probs");
    const int64_t requests = probs.rows, topk = probs.columns;
    const int64_t *old_paths = data_of<int64_t>(paths, {requests, kAny, kAny}, "paths"),
                  *all_slots = data_of<int64_t>(slots, {requests, kAny}, "slots");
    const int64_t leaves = paths.shape(1), width = paths.shape(2), stride = slots.shape(1);
    require(leaves > 0, "there must be a leaf");
    require_room(tree, first, leaves * topk);
    require(0 < depth && depth <= width && depth * topk <= stride, "paths and slots must reach this depth");
    choose_leaves(tree, first, old_paths, leaves, width, all_slots + (depth - 1) * topk, stride, depth,
                  data_of<int64_t>(leaf_indices, {4, requests, topk}, "indices"), probs,
                  data_of<int64_t>(new_paths, {requests, topk, width}, "new_paths"));
  });
}

}  // namespace alula
