// The Gated DeltaNet of ../../gated_delta.py, between its projections.
//
// Every token takes the same step, whether it is in a prompt, in a tree or folded in later:
//
//   read:    u = beta (v - decay S'k),   o = decay S'q + (k . q) u
//   update:  S = decay S + k u'
//
// A read leaves S alone, so siblings share it, and a token with no child needs no update. The
// columns of S are independent, so a head's matrix is stored as *strips* [Dk, a few columns], and
// one strip stays in L1 while all of a request's tokens go over it.
#include <unordered_map>
#include <vector>

#include "kernels.h"
#include "thread_pool.h"

namespace alula {
namespace {

constexpr float kUnitEps = 1e-6f;
constexpr int64_t kNone = -1;
constexpr int kMaxStripVectors = 2;
constexpr int64_t kPrefetchTokens = 4;  // rows lie too far apart for the hardware to follow

struct Token {
  const float *channels, *gates;  // [C], and b then a [2 Nv]
  int64_t parent;
  int64_t row = kNone;  // if its output is wanted
  int64_t save = kEmptyState;
  int64_t first_child = kNone, next_sibling = kNone;
};

// One pass over a strip: the update for a token's parent, if that is still due, and its own read.
struct Sweep {
  int64_t token;
  bool updates;
  int64_t from, to;  // copies of the strip: a scratch level, or kNone for the state in the pool
};

// A request's tokens, parents first. The rows of the state's window lead, as a chain of ancestors.
struct Plan {
  int64_t state, first_token, levels = 0;
  std::vector<Token> tokens;
  std::vector<Sweep> sweeps;

  int64_t add(const Token& token) {
    tokens.push_back(token);
    const int64_t index = tokens.size() - 1;
    if (token.parent != kNone) tokens[index].next_sibling = std::exchange(tokens[token.parent].first_child, index);
    return index;
  }

  // Depth first from `token`, whose update leads from one copy to the other. The last child that
  // has children takes its parent's copy over, so a chain needs one level.
  void schedule(int64_t token, int64_t from, int64_t to) {
    while (token != kNone) {
      levels = std::max(levels, to + 1);
      for (int64_t child = tokens[token].first_child; child != kNone; child = tokens[child].next_sibling, from = to)
        sweeps.push_back({child, token >= first_token && child == tokens[token].first_child, from, to});
      int64_t heir = kNone;
      for (int64_t child = tokens[token].first_child; child != kNone; child = tokens[child].next_sibling) {
        if (tokens[child].first_child == kNone) continue;
        if (heir != kNone) schedule(heir, to, to + 1);
        heir = child;
      }
      token = heir, to = std::max<int64_t>(to, 0);
    }
  }
};

struct Call {
  Matrix qkvz, ba;
  const GatedDeltaWeights& weights;
  float eps;
  const GatedDeltaCache& cache;
  Matrix out;

  int64_t channels() const { return weights.taps.columns; }
  float* window(int64_t state) const { return cache.windows + state * (weights.taps.rows - 1) * channels(); }
  float* matrix(int64_t state, int64_t head) const {
    return cache.matrices + (state * cache.value_heads + head) * cache.key_size * cache.value_size;
  }
};

Plan plan_request(const Call& call, const TreeLayout& layout, const StateLayout& states, size_t request) {
  const int64_t first = layout.row_starts[request], end = layout.row_starts[request + 1];
  const Indices trunk = layout.trunk(request);
  const int64_t trunk_length = trunk.size(), first_position = std::min(layout.positions[first], trunk_length);
  check_indices(states.lengths.subspan(request, 1), first_position + 1, "state length");

  Plan plan{states.slots[request], call.weights.taps.rows - 1, 0, {}, {}};
  const auto add_kept = [&](int64_t slot, int64_t parent) {
    check_indices({&slot, 1}, call.cache.input_rows.size(), "slot");
    const int64_t row = call.cache.input_rows[slot];
    check_indices({&row, 1}, call.cache.inputs.rows, "kept input row");
    if (row == kNotKept) throw std::invalid_argument("the inputs of slot " + std::to_string(slot) + " were not kept");
    return plan.add({call.cache.inputs[row], call.cache.inputs[row] + call.channels(), parent});
  };
  int64_t tip = kNone, position = states.lengths[request], row = first;
  for (int64_t i = 0; i < plan.first_token; ++i) tip = plan.add({call.window(plan.state) + i * call.channels(), nullptr, tip});
  for (; position < first_position; ++position) tip = add_kept(trunk[position], tip);
  for (; row < end && position < trunk_length && layout.positions[row] == position; ++row, ++position)
    tip = plan.add({call.qkvz[row], call.ba[row], tip, row, states.saves[row]});

  std::unordered_map<int64_t, int64_t> node_in;  // by KV slot
  for (; row < end; ++row) {
    const int64_t depth = layout.positions[row] - trunk_length;
    if (depth < 0 || position < trunk_length)
      throw std::invalid_argument("a request's rows must be its trunk's last positions in order, and then nodes");
    if (states.saves[row] != kEmptyState) throw std::invalid_argument("a state cannot be saved at a tree node");
    const Indices branch = layout.branch(row);
    int64_t parent = tip;
    for (const int64_t slot : branch.first(depth)) {
      const auto [node, is_new] = node_in.try_emplace(slot);
      if (is_new) node->second = add_kept(slot, parent);
      parent = node->second;
    }
    node_in[branch[depth]] = plan.add({call.qkvz[row], call.ba[row], parent, row});
  }
  plan.schedule(plan.first_token - 1, kNone, kNone);
  return plan;
}

// What a step needs of one token, for one head. Its query, key and value follow it in memory.
struct Step {
  Vec update[kMaxStripVectors];  // u, in the strip at hand
  float decay, beta, overlap;    // the last is k . q

  float* query() { return (float*)(this + 1); }
  float* key(int64_t key_size) { return query() + key_size; }
  float* value(int64_t key_size) { return query() + 2 * key_size; }  // the output takes its place
};

struct Strips {
  const float* from;
  float *to, *saved;
  const char* ahead;  // what to prefetch,
  int64_t pace;       // and how many bytes of it for each row
};

template <int Width, bool Updates, bool HasOutput, bool Saves>
__attribute__((noinline)) void sweep(Strips strips, int64_t key_size, Step& parent, Step& step, int64_t column) {
  constexpr int kChains = 2;  // even and odd rows are summed apart, to hide the latency
  const float *const query = step.query(), *const key = step.key(key_size), *const parent_key = parent.key(key_size);
  Vec by_key[kChains][Width] = {}, by_query[kChains][Width] = {}, update[Width] = {}, decay{};
  if constexpr (Updates) decay = splat(parent.decay), std::copy_n(parent.update, Width, update);
  for (int64_t first = 0; first < key_size; first += kChains) {
#pragma GCC unroll 2
    for (int chain = 0; chain < kChains; ++chain) {
      __builtin_prefetch(strips.ahead, 0, 2), strips.ahead += strips.pace;
      const int64_t i = first + chain;
      // Before any store, which could be to the same place for all that the compiler knows.
      const Vec k = splat(key[i]), q = splat(HasOutput ? query[i] : 0), parent_k = splat(Updates ? parent_key[i] : 0);
#pragma GCC unroll 2
      for (int v = 0; v < Width; ++v) {
        const int64_t at = (i * Width + v) * kLanes;
        Vec entries = load(strips.from + at);
        if constexpr (Updates) store(strips.to + at, entries = fma(parent_k, update[v], decay * entries));
        if constexpr (Saves) stream(strips.saved + at, entries);
        by_key[chain][v] = fma(k, entries, by_key[chain][v]);
        if constexpr (HasOutput) by_query[chain][v] = fma(q, entries, by_query[chain][v]);
      }
    }
  }
#pragma GCC unroll 2
  for (int v = 0; v < Width; ++v) {
    float* const value = step.value(key_size) + column + v * kLanes;
    step.update[v] = step.beta * (load(value) - step.decay * (by_key[0][v] + by_key[1][v]));
    if constexpr (HasOutput) store(value, step.decay * (by_query[0][v] + by_query[1][v]) + step.overlap * step.update[v]);
  }
}

// Only a row has an output, and only a row saves.
template <int Width, bool Updates>
auto* sweep_for(const Token& token) {
  if (token.row == kNone) return sweep<Width, Updates, false, false>;
  return token.save == kEmptyState ? sweep<Width, Updates, true, false> : sweep<Width, Updates, true, true>;
}

float dot(const float* a, const float* b, int64_t size) {
  Vec sum{};
  for (int64_t i = 0; i < size; i += kLanes) sum = fma(load(a + i), load(b + i), sum);
  return reduce_sum(sum);
}

void stream_copy(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) stream(to + i, load(from + i));
}

void make_unit(float* head, int64_t size, float length) {
  const float factor = length / std::sqrt(dot(head, head, size) + kUnitEps);
  for (int64_t i = 0; i < size; i += kLanes) store(head + i, load(head + i) * factor);
}

// Some value heads of one request, which use one key head.
class Task {
 public:
  Task(const Call& call, const Plan& plan)
      : call_(call), plan_(plan), key_size_(call.cache.key_size), value_size_(call.cache.value_size),
        step_vectors_(sizeof(Step) / sizeof(Vec) + (2 * key_size_ + value_size_) / kLanes) {
    thread_local std::vector<Vec> memory;
    const size_t scratch = plan.levels * key_size_ * kMaxStripVectors;
    memory.resize(std::max(memory.size(), scratch + plan.tokens.size() * step_vectors_));
    scratch_ = memory.data(), steps_ = scratch_ + scratch;
  }

  void run(int64_t first_head, int64_t heads) {
    const int64_t key_heads = call_.cache.key_heads, group = call_.cache.value_heads / key_heads, key_head = first_head / group;
    const bool is_first = first_head % group == 0;  // of the tasks that share the key head
    for_each_token([&](int64_t token) {
      float *const query = step(token).query(), *const key = step(token).key(key_size_);
      convolve(token, (key_heads + key_head) * key_size_, key_size_, is_first, key);
      make_unit(key, key_size_, 1);
      if (plan_.tokens[token].row == kNone) return;
      convolve(token, key_head * key_size_, key_size_, is_first, query);
      make_unit(query, key_size_, 1 / std::sqrt(float(key_size_)));
      step(token).overlap = dot(query, key, key_size_);
    });
    for (int64_t head = first_head; head < first_head + heads; ++head) {
      for_each_token([&](int64_t token) {
        convolve(token, 2 * key_heads * key_size_ + head * value_size_, value_size_, true, step(token).value(key_size_));
        set_gates(token, head);
      });
      prefetch_channels(head + 1);
      with_constant<kMaxStripVectors>(value_size_ % (kMaxStripVectors * kLanes) ? 1 : kMaxStripVectors,
                                      [&]<int Width>() { recur<Width>(head); });
      for_each_token([&](int64_t token) { write_output(token, head); });
    }
    finish_streams();
  }

 private:
  Step& step(int64_t token) const { return *(Step*)(steps_ + token * step_vectors_); }

  template <class Body>
  void for_each_token(const Body& body) const {
    for (size_t token = plan_.first_token; token < plan_.tokens.size(); ++token) body(token);
  }

  const Token& upcoming(int64_t token) const {
    return plan_.tokens[std::min<size_t>(token + kPrefetchTokens, plan_.tokens.size() - 1)];
  }

  // What a head's first convolutions will read, all of which has left the caches since the last pass.
  void prefetch_channels(int64_t head) const {
    const int64_t key_heads = call_.cache.key_heads, group = call_.cache.value_heads / key_heads;
    if (head == call_.cache.value_heads) return;
    const auto fetch = [&](const float* channels) {
      prefetch_bytes(channels + 2 * key_heads * key_size_ + head * value_size_, value_size_ * sizeof(float));
      if (head % group) return;
      prefetch_bytes(channels + head / group * key_size_, key_size_ * sizeof(float));
      prefetch_bytes(channels + (key_heads + head / group) * key_size_, key_size_ * sizeof(float));
    };
    for (int64_t tap = 0; tap < call_.weights.taps.rows; ++tap) fetch(call_.weights.taps[tap]);
    for (int64_t token = 0; token < std::min<int64_t>(plan_.first_token + kPrefetchTokens, plan_.tokens.size()); ++token)
      fetch(plan_.tokens[token].channels);
  }

  // Some channels of a token after the convolution and SiLU. Also `saves` their part of a window.
  void convolve(int64_t token, int64_t first, int64_t count, bool saves, float* out) const {
    const Matrix taps = call_.weights.taps;
    const float* history[kMaxTaps];
    for (int64_t tap = taps.rows - 1, at = token; tap >= 0; --tap, at = plan_.tokens[at].parent)
      history[tap] = plan_.tokens[at].channels + first;
    const float* const ahead = upcoming(token).channels + first;
    for (int64_t i = 0; i < count; i += kLanes) {
      __builtin_prefetch(ahead + i);
      Vec sum{};
      for (int64_t tap = 0; tap < taps.rows; ++tap) sum = fma(load(history[tap] + i), load(taps[tap] + first + i), sum);
      store(out + i, sum);
    }
    for (int64_t i = 0; i < count; i += kLanes) store(out + i, silu(load(out + i)));  // apart, more of them overlap
    if (const int64_t save = plan_.tokens[token].save; saves && save != kEmptyState)
      for (int64_t tap = 0; tap + 1 < taps.rows; ++tap)
        stream_copy(history[tap], count, call_.window(save) + tap * taps.columns + first);
  }

  void set_gates(int64_t token, int64_t head) const {
    const float* const gates = plan_.tokens[token].gates;
    const float a = gates[call_.cache.value_heads + head] + call_.weights.dt_bias[head];
    const float softplus = std::max(a, 0.f) + std::log1p(std::exp(-std::abs(a)));
    step(token).decay = exp_nonpositive(splat(call_.weights.decay[head] * softplus))[0];
    step(token).beta = sigmoid(splat(gates[head]))[0];
  }

  template <int Width>
  void recur(int64_t head) const {
    const int64_t count = plan_.sweeps.size(), strip_size = key_size_ * Width * kLanes;
    const int64_t pace = ceil_div(Width * sizeof(Vec), count), share = strip_size * sizeof(float) / count;
    const auto level = [&](int64_t index) { return (float*)scratch_ + index * strip_size; };
    for (int64_t column = 0; column < value_size_; column += Width * kLanes) {
      const float* const stored = call_.matrix(plan_.state, head) + column * key_size_;
      const char* ahead = (const char*)(stored + strip_size);  // each sweep fetches a share of the next strip
      for (const auto& [index, updates, from, to] : plan_.sweeps) {
        const Token& token = plan_.tokens[index];
        float* const saved = call_.matrix(token.save, head) + column * key_size_;
        const Strips strips{from == kNone ? stored : level(from), updates ? level(to) : nullptr, saved, ahead, pace};
        auto* const run = updates ? sweep_for<Width, true>(token) : sweep_for<Width, false>(token);
        run(strips, key_size_, step(token.parent), step(index), column);
        ahead += share;
      }
    }
  }

  void write_output(int64_t token, int64_t head) const {
    const int64_t row = plan_.tokens[token].row, later = std::max(upcoming(token).row, row), first = head * value_size_;
    if (row == kNone) return;
    const float* const output = step(token).value(key_size_);
    const float factor = 1 / std::sqrt(dot(output, output, value_size_) / value_size_ + call_.eps);
    for (int64_t i = 0; i < value_size_; i += kLanes) {
      const int64_t gate = call_.channels() + first + i;
      __builtin_prefetch(call_.qkvz[later] + gate), __builtin_prefetch(call_.out[later] + first + i, 1);
      const Vec normed = load(output + i) * factor * load(call_.weights.norm + i);
      store(call_.out[row] + first + i, normed * silu(load(call_.qkvz[row] + gate)));
    }
  }

  const Call& call_;
  const Plan& plan_;
  const int64_t key_size_, value_size_, step_vectors_;
  Vec *scratch_, *steps_;
};

// The value heads of a key head share its convolutions, unless threads would then stand idle.
int64_t heads_per_task(const std::vector<Plan>& plans, const GatedDeltaCache& cache) {
  int64_t total = 0, longest = 1;
  for (const Plan& plan : plans) total += plan.sweeps.size(), longest = std::max<int64_t>(longest, plan.sweeps.size());
  const int64_t group = cache.value_heads / cache.key_heads, long_tasks = total / longest * cache.key_heads;
  const int64_t together = ceil_div(long_tasks, num_threads()) * group, apart = ceil_div(long_tasks * group, num_threads());
  return 8 * apart < 7 * together ? 1 : group;
}

void check_states(const GatedDeltaCache& cache, const StateLayout& states, Indices slots) {
  check_indices(slots, cache.input_rows.size(), "slot");
  check_indices(states.input_rows, cache.inputs.rows, "input row");
  check_indices(states.slots, cache.states, "state slot");
  check_indices(states.saves, cache.states, "saved state slot");
  for (const int64_t save : states.saves)
    if (save != kEmptyState && std::ranges::count(states.slots, save))
      throw std::invalid_argument("state slot " + std::to_string(save) + " is both read and saved to");
}

}  // namespace

void gated_delta(Matrix qkvz, Matrix ba, const GatedDeltaWeights& weights, float eps, const GatedDeltaCache& cache,
                 const TreeLayout& layout, Indices slots, const StateLayout& states, Matrix out) {
  check_layout(layout);
  check_states(cache, states, slots);
  const Call call{qkvz, ba, weights, eps, cache, out};
  std::vector<Plan> plans;
  for (size_t request = 0; request < layout.requests(); ++request)
    if (layout.row_starts[request] < layout.row_starts[request + 1]) plans.push_back(plan_request(call, layout, states, request));

  const int64_t rows = layout.row_starts.back(), heads = heads_per_task(plans, cache), tasks = cache.value_heads / heads;
  for (int64_t row = 0; row < rows; ++row) cache.input_rows[slots[row]] = states.input_rows[row];
  parallel_for(
      plans.size() * tasks, [&](int64_t task) { Task(call, plans[task / tasks]).run(task % tasks * heads, heads); },
      [&](int64_t task) { return plans[task / tasks].sweeps.size() * heads; });
  std::vector<int64_t> kept;
  for (int64_t row = 0; row < rows; ++row)
    if (states.input_rows[row] != kNotKept) kept.push_back(row);
  parallel_for(kept.size(), [&](int64_t i) {
    float* const to = cache.inputs[states.input_rows[kept[i]]];
    stream_copy(qkvz[kept[i]], call.channels(), to);
    std::copy_n(ba[kept[i]], ba.columns, to + call.channels());
    finish_streams();
  });
  std::fill(out[rows], out[out.rows], 0.f);
}

}  // namespace alula
