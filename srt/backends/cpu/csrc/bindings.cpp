// The bindings of the kernels that read no packed weight.
#include "bindings.h"

#include <thread>

#include "thread_pool.h"

namespace alula {
namespace {

constexpr int kHeadSizeMultiple = 32;  // half a head is whole vectors, in every instruction set

using OptionalArray = std::optional<Array>;

const float* floats_or_null(const OptionalArray& array, std::initializer_list<int64_t> shape, const char* name) {
  return array ? data_of<float>(*array, shape, name) : nullptr;
}

Activation activation_of(int number) {
  require(0 <= number && number <= int(Activation::kClampedSwiglu), "there is no such activation");
  return Activation(number);
}

Matrix rotations_of(const Array& rotations, int64_t head_size) {
  const Matrix angles = matrix(rotations, kAny, kAny, "rotations");
  require(angles.columns % 2 == 0 && angles.columns <= head_size, "rotations must be pairs that fit in a head");
  return angles;
}

KvPool kv_pool(const Array& data, const OptionalArray& scales) {
  require(scales.has_value() == (data.dtype() == nb::dtype<int8_t>()), "KV needs scales if it is int8, and only then");
  if (!scales) return {data.data(), nullptr};
  check_shape(*scales, {int64_t(data.shape(0)), int64_t(data.shape(1)), int64_t(data.shape(2)) / kKvGroup}, "KV's scales");
  require(element_of(*scales) == Element::kFloat16, "KV's scales must be float16");
  return {data.data(), static_cast<Float16*>(scales->data())};
}

KvCache kv_cache(const Array& keys, const OptionalArray& key_scales, const Array& values,
                 const OptionalArray& value_scales, Matrix queries) {
  check_shape(keys, {kAny, kAny, kAny}, "keys");
  const int64_t heads = keys.shape(0), slots = keys.shape(1), head_size = keys.shape(2);
  check_shape(values, {heads, slots, head_size}, "values");
  require(values.dtype() == keys.dtype(), "keys and values must have one type");
  const KvCache cache{kv_pool(keys, key_scales), kv_pool(values, value_scales), key_scales ? Element{} : element_of(keys),
                      heads, slots, head_size};
  require(keys.size() > 0 && cache.head_size % kHeadSizeMultiple == 0, "the head size must be a multiple of 32");
  require(queries.columns > 0 && queries.columns % (cache.heads * cache.head_size) == 0,
          "each KV head must serve a whole number of query heads");
  return cache;
}

TreeLayout tree_layout(int64_t rows, const Array& positions, const Array& branch_slots, const Array& row_starts,
                       const Array& trunk_starts, const Array& trunk_slots, int64_t window) {
  require(window > 0, "the window must hold at least one key");
  require(row_starts.size() > 0, "row_starts needs at least one entry");
  return {indices(positions, {rows}, "positions"),
          indices(branch_slots, {rows, kAny}, "branch_slots"),
          indices(row_starts, {kAny}, "row_starts"),
          indices(trunk_starts, {int64_t(row_starts.size())}, "trunk_starts"),
          indices(trunk_slots, {kAny}, "trunk_slots"),
          int64_t(branch_slots.shape(1)),
          window};
}

constexpr int kStateSizeMultiple = 16;  // whole vectors, in every instruction set

GatedDeltaCache gated_delta_cache(const Array& matrices, const Array& windows, const Array& inputs,
                                  const Array& input_rows, Matrix taps) {
  float* const data = data_of<float>(matrices, {kAny, kAny, kAny, kAny}, "matrices");
  const int64_t states = matrices.shape(0), heads = matrices.shape(1), key_size = matrices.shape(2), value_size = matrices.shape(3);
  require(matrices.size() > 0 && key_size % kStateSizeMultiple == 0 && value_size % kStateSizeMultiple == 0,
          "the Gated DeltaNet's head sizes must be multiples of 16");
  require(2 <= taps.rows && taps.rows <= kMaxTaps, "the Gated DeltaNet's convolution must have 2 to 8 taps");
  const int64_t paired = taps.columns - heads * value_size, key_heads = paired / (2 * key_size);
  require(key_heads > 0 && paired % (2 * key_size) == 0 && heads % key_heads == 0,
          "the channels must hold whole key heads, each with a whole number of value heads");
  return {data, data_of<float>(windows, {states, taps.rows - 1, taps.columns}, "windows"),
          states, key_heads, heads, key_size, value_size,
          matrix(inputs, kAny, taps.columns + 2 * heads, "inputs"),
          {data_of<int64_t>(input_rows, {kAny}, "the cache's input_rows"), input_rows.size()}};
}

Matrix logits_of(const Array& logits) {
  const Matrix values = matrix(logits, kAny, kAny, "logits");
  require(values.columns > 0, "logits need at least one token");
  return values;
}

}  // namespace

void bind(nb::module_& module) {
  module.attr("HEAD_SIZE_MULTIPLE") = kHeadSizeMultiple;
  module.def("set_num_threads", set_num_threads, nb::arg("count"), nb::arg("cpus") = std::thread::hardware_concurrency(),
             nb::arg("affinities") = std::vector<std::vector<int>>());
  module.def("start_task_log", start_task_log);
  module.def("stop_task_log", stop_task_log);
  nb::class_<Tape>(module, "Tape").def("replay", &Tape::replay, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Kernels> kernels(module, "Kernels");
  kernels.def(nb::init<>());
  kernels.def("start_recording", [](Kernels& self) { self.recording.emplace(); });
  kernels.def("stop_recording", [](Kernels& self) { return std::exchange(self.recording, std::nullopt); });

  bind_weights(module, kernels);
  bind_drafting(module);

  kernels.def("add_bias", [](Kernels& self, Array x, Array bias, Array out) {
    const Matrix from = matrix(x, kAny, kAny, "x");
    self.run(add_bias, from, data_of<float>(bias, {from.columns}, "bias"), matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("norm_heads", [](Kernels& self, Array qkv, Array query_weight, Array key_weight, int64_t kv_heads,
                               float eps, bool norms_values, Array out) {
    const Matrix from = matrix(qkv, kAny, kAny, "qkv");
    const int64_t size = query_weight.size();
    require(size > 0 && from.columns % size == 0 && 0 <= kv_heads && kv_heads <= from.columns / size / 3,
            "qkv must hold whole heads of queries, keys and values");
    self.run(norm_heads, from, data_of<float>(query_weight, {size}, "query_weight"),
             data_of<float>(key_weight, {size}, "key_weight"), size, kv_heads, eps, norms_values,
             matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("experts", [](Kernels& self, Array x, Array scores, const ExpertTable& gate_up, const ExpertTable& down,
                            int64_t top_k, bool rescale, int activation, OptionalArray gate_up_bias,
                            OptionalArray down_bias, OptionalArray scales, Array out) {
    const int64_t count = gate_up.products.size();
    require(down.products.size() == size_t(count), "gate_up and down must have the same experts");
    require(0 < top_k && top_k <= count, "top_k must be from 1 to the number of experts");
    const Product &widen = *gate_up.products[0], &narrow = *down.products[0];
    require(widen.outputs == 2 * narrow.inputs && narrow.outputs == widen.inputs,
            "gate_up must be [2 * width, hidden], and down [hidden, width]");
    const Matrix from = matrix(x, kAny, widen.inputs, "x");
    const ExpertVariant variant{activation_of(activation), floats_or_null(gate_up_bias, {count, widen.outputs}, "gate_up_bias"),
                                floats_or_null(down_bias, {count, narrow.outputs}, "down_bias"),
                                floats_or_null(scales, {count}, "scales")};
    self.run(experts, from, matrix(scores, from.rows, count, "scores"), std::cref(gate_up.products),
             std::cref(down.products), top_k, rescale, variant, matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("add", [](Kernels& self, Array x, Array y, Array out) {
    const Matrix left = matrix(x, kAny, kAny, "x");
    self.run(add, left, matrix(y, left.rows, left.columns, "y"), matrix(out, left.rows, left.columns, "out"));
  });

  kernels.def("scale", [](Kernels& self, Array x, float factor, Array out) {
    const Matrix from = matrix(x, kAny, kAny, "x");
    self.run(scale, from, factor, matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("take_rows", [](Kernels& self, Array x, Array rows, Array out) {
    const Matrix from = matrix(x, kAny, kAny, "x");
    const Indices taken = indices(rows, {kAny}, "rows");
    self.run(take_rows, from, taken, matrix(out, taken.size(), from.columns, "out"));
  });

  kernels.def("rms_norm", [](Kernels& self, Array x, Array weight, float eps, Array out) {
    const Matrix from = matrix(x, kAny, kAny, "x");
    self.run(rms_norm, from, data_of<float>(weight, {from.columns}, "weight"), eps,
             matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("add_rms_norm", [](Kernels& self, Array x, Array residual, Array weight, float eps, Array total, Array out) {
    const Matrix from = matrix(x, kAny, kAny, "x");
    self.run(add_rms_norm, from, matrix(residual, from.rows, from.columns, "residual"), data_of<float>(weight, {from.columns}, "weight"),
             eps, matrix(total, from.rows, from.columns, "total"), matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("glu", [](Kernels& self, Array gate_up, int activation, Array out) {
    const Matrix result = matrix(out, kAny, kAny, "out");
    self.run(glu, matrix(gate_up, result.rows, 2 * result.columns, "gate_up"), activation_of(activation), result);
  });

  kernels.def("gelu_mul", [](Kernels& self, Array x, Array gates, Array out) {
    const Matrix from = matrix(x, kAny, kAny, "x");
    self.run(gelu_mul, from, matrix(gates, from.rows, from.columns, "gates"), matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("soft_cap", [](Kernels& self, Array logits, float cap, Array out) {
    const Matrix from = matrix(logits, kAny, kAny, "logits");
    self.run(soft_cap, from, cap, matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("sigmoid_mul", [](Kernels& self, Array x, Array gates, Array out) {
    const Matrix from = matrix(x, kAny, kAny, "x");
    const Matrix by = matrix(gates, from.rows, kAny, "gates");
    require(by.columns == 1 || by.columns == from.columns, "gates must have one column, or as many as x");
    self.run(sigmoid_mul, from, by, matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("split_gates", [](Kernels& self, Array qkv, int64_t head_size, Array gates, Array out) {
    const Matrix from = matrix(qkv, kAny, kAny, "qkv"), taken = matrix(gates, from.rows, kAny, "gates");
    require(head_size > 0 && taken.columns % head_size == 0 && 2 * taken.columns <= from.columns,
            "qkv must hold a query and a gate for each head");
    self.run(split_gates, from, head_size, taken, matrix(out, from.rows, from.columns - taken.columns, "out"));
  });

  kernels.def("block_conv", [](Kernels& self, Array x, Array base, Array taps, int64_t side, int64_t block, Array out) {
    const Matrix from = matrix(x, kAny, kAny, "x"), own = matrix(taps, from.rows, kAny, "taps");
    float* const bases = data_of<float>(base, {kAny, kAny, from.columns}, "base");
    const int64_t sides = base.shape(0), count = base.shape(1);
    require(0 <= side && side < sides && count > 0 && block > 0, "there must be such a side, a tap and a row in a block");
    const int64_t groups = own.columns / (sides * count);
    require(groups > 0 && groups * sides * count == own.columns && from.columns % groups == 0,
            "taps must have a column for each side, tap and group of channels");
    self.run(block_conv, from, Matrix{bases + side * count * from.columns, count, from.columns}, own, side * count * groups,
             groups, block, matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("rope", [](Kernels& self, Array queries, Array rotations, Array positions, int64_t head_size, Array out) {
    const Matrix from = matrix(queries, kAny, kAny, "queries");
    require(head_size > 0 && from.columns % head_size == 0, "queries must be whole heads");
    self.run(rope, from, rotations_of(rotations, head_size), indices(positions, {from.rows}, "positions"), head_size,
             matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("rope_store", [](Kernels& self, Array qkv, Array rotations, Array positions, Array slots, Array keys,
                               OptionalArray key_scales, Array values, OptionalArray value_scales, Array out) {
    const Matrix queries = matrix(out, kAny, kAny, "queries");
    const KvCache cache = kv_cache(keys, key_scales, values, value_scales, queries);
    const Matrix angles = rotations_of(rotations, cache.head_size);
    self.run(rope_store, matrix(qkv, queries.rows, queries.columns + 2 * cache.heads * cache.head_size, "qkv"),
             angles, indices(positions, {queries.rows}, "positions"), indices(slots, {queries.rows}, "slots"), cache, queries);
  });

  kernels.def("attend", [](Kernels& self, Array queries, Array keys, OptionalArray key_scales, Array values,
                           OptionalArray value_scales, Array positions, Array branch_slots, Array row_starts,
                           Array trunk_starts, Array trunk_slots, std::optional<int64_t> window, OptionalArray sinks,
                           Array out) {
    const Matrix from = matrix(queries, kAny, kAny, "queries");
    const TreeLayout layout =
        tree_layout(from.rows, positions, branch_slots, row_starts, trunk_starts, trunk_slots, window.value_or(kMaxSize));
    const KvCache cache = kv_cache(keys, key_scales, values, value_scales, from);
    self.run(attend, from, cache, layout, floats_or_null(sinks, {from.columns / cache.head_size}, "sinks"),
             matrix(out, from.rows, from.columns, "out"));
  });

  kernels.def("gated_delta", [](Kernels& self, Array qkvz, Array ba, Array taps, Array decay, Array dt_bias, Array norm,
                                float eps, Array matrices, Array windows, Array inputs, Array input_rows, Array positions,
                                Array branch_slots, Array row_starts, Array trunk_starts, Array trunk_slots, Array slots,
                                Array state_slots, Array lengths, Array saves, Array kept_at, Array out) {
    const Matrix filter = matrix(taps, kAny, kAny, "taps");
    const GatedDeltaCache cache = gated_delta_cache(matrices, windows, inputs, input_rows, filter);
    const int64_t heads = cache.value_heads, width = heads * cache.value_size;
    const GatedDeltaWeights weights{filter, data_of<float>(decay, {heads}, "decay"), data_of<float>(dt_bias, {heads}, "dt_bias"),
                                    data_of<float>(norm, {cache.value_size}, "norm")};
    const Matrix from = matrix(qkvz, kAny, filter.columns + width, "qkvz");
    const TreeLayout layout = tree_layout(from.rows, positions, branch_slots, row_starts, trunk_starts, trunk_slots, kMaxSize);
    const int64_t rows = from.rows, requests = layout.requests();
    const StateLayout states{indices(state_slots, {requests}, "the states' slots"), indices(lengths, {requests}, "lengths"),
                             indices(saves, {rows}, "saves"), indices(kept_at, {rows}, "input_rows")};
    self.run(gated_delta, from, matrix(ba, rows, 2 * heads, "ba"), weights, eps, cache, layout,
             indices(slots, {rows}, "slots"), states, matrix(out, rows, width, "out"));
  });

  kernels.def("top_tokens", [](Kernels& self, Array logits, float temperature, Array probs, Array token_ids) {
    const Matrix from = logits_of(logits), best = matrix(probs, from.rows, kAny, "probs");
    require(0 < best.columns && best.columns <= from.columns, "the count must be from 1 to the vocabulary size");
    self.run(top_tokens, from, temperature, best, data_of<int64_t>(token_ids, {best.rows, best.columns}, "token_ids"));
  });

  kernels.def("best_token", [](Kernels& self, Array logits, Array token_ids) {
    const Matrix from = logits_of(logits);
    self.run(best_token, from, data_of<int64_t>(token_ids, {from.rows}, "token_ids"));
  });

  kernels.def("sample", [](Kernels& self, Array logits, Array filters, Array counters, Array token_ids) {
    const Matrix from = logits_of(logits);
    self.run(sample, from, matrix(filters, from.rows, 4, "filters"), data_of<int64_t>(counters, {from.rows, 2}, "counters"),
             data_of<int64_t>(token_ids, {from.rows}, "token_ids"));
  });
}

}  // namespace alula
