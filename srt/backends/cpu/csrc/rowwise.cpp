// The small ops, which work on one row at a time.
#include "kernels.h"
#include "thread_pool.h"

namespace alula {
namespace {

// Handing a task to another core costs about as much as this many elements.
constexpr int64_t kTaskElements = 8 << 10;

template <class Body>
void for_each_row(Matrix x, const Body& body) {
  const int64_t per_task = ceil_div(kTaskElements, std::max<int64_t>(x.columns, 1));
  parallel_for(ceil_div(x.rows, per_task), [&](int64_t task) {
    for (int64_t row = task * per_task; row < std::min(x.rows, (task + 1) * per_task); ++row) body(row);
  });
}

// Runs body(row, first column, columns) over all of x, for an op whose elements do not mix. Rows
// are cut at whole vectors.
template <class Body>
void for_each_run(Matrix x, const Body& body) {
  const int64_t runs = x.columns / kTaskElements;
  if (runs < 2) return for_each_row(x, [&](int64_t row) { body(row, 0, x.columns); });
  const int64_t length = round_up(ceil_div(x.columns, runs), kLanes), count = ceil_div(x.columns, length);
  parallel_for(x.rows * count, [&](int64_t task) {
    const int64_t first = task % count * length;
    body(task / count, first, std::min(length, x.columns - first));
  });
}

// out[row][i:i + kLanes] = body(row, i, elements left)
template <class Body>
void fill(Matrix out, const Body& body) {
  for_each_run(out, [&](int64_t row, int64_t first, int64_t count) {
    for (int64_t i = first, end = first + count; i < end; i += kLanes) store_upto(out[row] + i, end - i, body(row, i, end - i));
  });
}

// `weight` may be null.
void normalize(const float* x, const float* weight, float eps, int64_t size, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = load_upto(x + i, size - i);
    squares = fma(value, value, squares);
  }
  const float scale = 1 / std::sqrt(reduce_sum(squares) / size + eps);
  for (int64_t i = 0; i < size; i += kLanes)
    store_upto(out + i, size - i, load_upto(x + i, size - i) * scale * (weight ? load_upto(weight + i, size - i) : splat(1)));
}

void rotate(const float* head, const float* rotation, int64_t half, int64_t size, float* out) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const Vec cos = load_upto(rotation + i, left), sin = load_upto(rotation + half + i, left);
    const Vec low = load_upto(head + i, left), high = load_upto(head + half + i, left);
    store_upto(out + i, left, low * cos - high * sin);
    store_upto(out + half + i, left, high * cos + low * sin);
  }
  std::copy(head + 2 * half, head + size, out + 2 * half);
}

// Near 0, where 1 - e^-2x would cancel, by its series.
Vec tanh(Vec x) {
  const Vec small = exp_nonpositive(x < 0 ? 2 * x : -2 * x), far = (1 - small) / (1 + small), square = x * x;
  Vec series = splat(62.f / 2835);
  for (const float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = fma(series, square, splat(term));
  return square < 0.0625f ? x * series : x < 0 ? -far : far;
}

Vec gated(Vec gate, Vec x, Activation activation) {
  if (activation == Activation::kSilu) return silu(gate) * x;
  // (1 + tanh(y)) / 2 is sigmoid(2 y).
  if (activation == Activation::kGelu) return gate * sigmoid(gate * fma(gate * gate, splat(0.0713548163f), splat(1.59576912f))) * x;
  const Vec limit = splat(7), clamped = min(limit, gate);  // in this order they keep a NaN
  return clamped * sigmoid(1.702f * clamped) * (min(limit, max(-limit, x)) + 1);
}

}  // namespace

void add(Matrix x, Matrix y, Matrix out) {
  fill(out, [&](int64_t row, int64_t i, int64_t left) { return load_upto(x[row] + i, left) + load_upto(y[row] + i, left); });
}

void add_bias(Matrix x, const float* bias, Matrix out) {
  fill(out, [&](int64_t row, int64_t i, int64_t left) { return load_upto(x[row] + i, left) + load_upto(bias + i, left); });
}

void scale(Matrix x, float factor, Matrix out) {
  fill(out, [&](int64_t row, int64_t i, int64_t left) { return load_upto(x[row] + i, left) * factor; });
}

void take_rows(Matrix x, Indices rows, Matrix out) {
  check_indices(rows, x.rows, "row");
  for_each_row(out, [&](int64_t row) { std::copy_n(x[rows[row]], x.columns, out[row]); });
}

void rms_norm(Matrix x, const float* weight, float eps, Matrix out) {
  for_each_row(x, [&](int64_t row) { normalize(x[row], weight, eps, x.columns, out[row]); });
}

void add_rms_norm(Matrix x, Matrix residual, const float* weight, float eps, Matrix total, Matrix out) {
  for_each_row(x, [&](int64_t row) {
    for (int64_t i = 0, left = x.columns; left > 0; i += kLanes, left -= kLanes)
      store_upto(total[row] + i, left, load_upto(x[row] + i, left) + load_upto(residual[row] + i, left));
    normalize(total[row], weight, eps, x.columns, out[row]);
  });
}

void norm_heads(Matrix qkv, const float* query_weight, const float* key_weight, int64_t head_size, int64_t kv_heads,
                float eps, bool norms_values, Matrix out) {
  const int64_t values = qkv.columns - kv_heads * head_size, keys = values - kv_heads * head_size;
  const int64_t end = norms_values ? qkv.columns : values;
  for_each_row(qkv, [&](int64_t row) {
    for (int64_t at = 0; at < end; at += head_size)
      normalize(qkv[row] + at, at < keys ? query_weight : at < values ? key_weight : nullptr, eps, head_size, out[row] + at);
    std::copy(qkv[row] + end, qkv[row + 1], out[row] + end);
  });
}

void gate_row(const float* gates, const float* x, int64_t width, Activation activation, float* out) {
  for (int64_t i = 0; i < width; i += kLanes)
    store_upto(out + i, width - i, gated(load_upto(gates + i, width - i), load_upto(x + i, width - i), activation));
}

void glu(Matrix gate_up, Activation activation, Matrix out) {
  for_each_run(out, [&](int64_t row, int64_t first, int64_t count) {
    gate_row(gate_up[row] + first, gate_up[row] + out.columns + first, count, activation, out[row] + first);
  });
}

void gelu_mul(Matrix x, Matrix gates, Matrix out) {
  for_each_run(out, [&](int64_t row, int64_t first, int64_t count) {
    gate_row(gates[row] + first, x[row] + first, count, Activation::kGelu, out[row] + first);
  });
}

void soft_cap(Matrix logits, float cap, Matrix out) {
  fill(out, [&](int64_t row, int64_t i, int64_t left) { return cap * tanh(load_upto(logits[row] + i, left) / cap); });
}

void sigmoid_mul(Matrix x, Matrix gates, Matrix out) {
  fill(out, [&](int64_t row, int64_t i, int64_t left) {
    return load_upto(x[row] + i, left) * sigmoid(gates.columns == 1 ? splat(*gates[row]) : load_upto(gates[row] + i, left));
  });
}

void split_gates(Matrix qkv, int64_t head_size, Matrix gates, Matrix out) {
  for_each_row(qkv, [&](int64_t row) {
    for (int64_t at = 0; at < gates.columns; at += head_size) {
      std::copy_n(qkv[row] + 2 * at, head_size, out[row] + at);
      std::copy_n(qkv[row] + 2 * at + head_size, head_size, gates[row] + at);
    }
    std::copy(qkv[row] + 2 * gates.columns, qkv[row + 1], out[row] + gates.columns);
  });
}

// `base` is one side's, whose own taps start at the column `first_tap`.
void block_conv(Matrix x, Matrix base, Matrix taps, int64_t first_tap, int64_t groups, int64_t block, Matrix out) {
  const int64_t size = x.columns / groups;
  for_each_row(x, [&](int64_t row) {
    const int64_t count = std::min(base.rows, row % block + 1);
    for (int64_t group = 0; group < groups; ++group)
      for (int64_t at = group * size, left = size; left > 0; at += kLanes, left -= kLanes) {
        Vec total{};
        for (int64_t k = 0; k < count; ++k) {
          const Vec weights = load_upto(base[k] + at, left) + taps[row][first_tap + k * groups + group];
          total = fma(weights, load_upto(x[row - k] + at, left), total);
        }
        store_upto(out[row] + at, left, total);
      }
  });
}

void rope(Matrix queries, Matrix rotations, Indices positions, int64_t head_size, Matrix out) {
  check_indices(positions, rotations.rows, "position");
  for_each_row(queries, [&](int64_t row) {
    for (int64_t at = 0; at < queries.columns; at += head_size)
      rotate(queries[row] + at, rotations[positions[row]], rotations.columns / 2, head_size, out[row] + at);
  });
}

void rope_store(Matrix qkv, Matrix rotations, Indices positions, Indices slots, const KvCache& cache,
                Matrix queries) {
  check_indices(positions, rotations.rows, "position");
  check_indices(slots, cache.slots, "slot");
  const int64_t size = cache.head_size, half = rotations.columns / 2;
  with_kv_type(cache, [&]<class T>() {
    for_each_row(qkv, [&](int64_t row) {
      const float* rotation = rotations[positions[row]];
      float* const rotated = queries[row];  // free until the queries' turn
      for (int64_t head = 0; head < cache.heads; ++head) {
        const float* key = qkv[row] + queries.columns + head * size;
        rotate(key, rotation, half, size, rotated);
        store_head(HeadCache<T>(cache, cache.keys, head)[slots[row]], rotated, size);
        store_head(HeadCache<T>(cache, cache.values, head)[slots[row]], key + cache.heads * size, size);
      }
      for (int64_t at = 0; at < queries.columns; at += size) rotate(qkv[row] + at, rotation, half, size, queries[row] + at);
    });
  });
}

}  // namespace alula
