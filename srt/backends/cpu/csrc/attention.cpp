// Tree attention. A *block* is one KV head and some rows of one request, and reads the trunk once
// for all of them.
//
// Positions are cut into *segments* at multiples of kSegment, trunk and branch alike. Each gives a
// row a *partial* softmax, and partials are merged in pairs, up a binary tree over the segments'
// numbers. A segment that a row does not see changes none of its bits. So a task may take any
// subtree, and every sum runs in the same order as if the row were decoded alone by one thread.
#include <limits>
#include <numbers>
#include <vector>

#include "attention_tiles.h"
#include "kernels.h"
#include "thread_pool.h"

namespace alula {
namespace {

constexpr int64_t kMaxBlockQueries = 96, kMinBlockQueries = 12;
constexpr int64_t kTasksPerThread = 8;
constexpr int64_t kReadQueries = 8;  // reading a key from memory takes as long as this many queries' products
constexpr int64_t kUnsplitWork = 2 * kSegment * kReadQueries;  // less does not repay a second loop

// Scores are in units of log 2. The peak of no scores is finite, so that two such can be merged.
constexpr float kLog2E = std::numbers::log2e_v<float>, kNoPeak = std::numeric_limits<float>::lowest();

// 2^x for x <= 0, to two parts in 10^7, and exactly 1 at 0. Zero below -60, which keeps slow
// subnormals out of the products that follow. NaN stays NaN.
inline Vec exp2_nonpositive(Vec x) {
  const Vec rounder = splat(0x1.8p23f + 127);  // adding it leaves a biased exponent in the low bits
  const Vec shifted = x + rounder, fraction = x - (shifted - rounder);
  Vec series = splat(0.00132647273f);
  for (const float term : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.f}) series = fma(series, fraction, splat(term));
  return x < -60.f ? Vec{} : series * (Vec)((BitVec)shifted << 23);
}

// Positions, or segments, from `first` up to `end`.
struct Range {
  int64_t first, end;

  int64_t size() const { return std::max<int64_t>(end - first, 0); }
  Range operator&(Range other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
};

Range positions_in(Range segments) { return {segments.first * kSegment, segments.end * kSegment}; }

// The entries in a range, as far as there are any.
Indices between(Indices slots, Range range) {
  range = range & Range{0, int64_t(slots.size())};
  return range.size() ? slots.subspan(range.first, range.size()) : Indices{};
}

// For each query: its weighted sum of values, its weights' sum in lanes, and the score whose weight is 1.
struct Partials : Strided {
  static int64_t stride_for(int64_t head_size) { return round_up(head_size, kTileWidth) + 2 * kLanes; }

  float* total(int64_t query) const { return (*this)[query + 1] - 2 * kLanes; }
  float* peak(int64_t query) const { return (*this)[query + 1] - kLanes; }  // in every lane

  void merge(Partials later, int64_t count) const {
    for (int64_t query = 0; query < count; ++query) {
      const Vec own = load(peak(query)), other = load(later.peak(query)), best = max(own, other);
      const Vec own_factor = exp2_nonpositive(own - best), other_factor = exp2_nonpositive(other - best);
      float* const to = (*this)[query];
      const float* const from = later[query];
      for (int64_t i = 0; i < stride - kLanes; i += kLanes) store(to + i, fma(load(to + i), own_factor, load(from + i) * other_factor));
      store(peak(query), best);
    }
  }
};

// Turns one query's scores into weights, and fills in its total and its peak.
void exponentiate(float* scores, int64_t count, Partials partials, int64_t query) {
  constexpr int kChains = 4;  // hide the latency of `max`
  if (count % kTileWidth)
    for (int i = 0; i < kTileWidth; i += kLanes) store(scores + count + i, splat(-INFINITY));
  Vec best[kChains], total{};
  std::fill_n(best, kChains, splat(kNoPeak));
  for (int64_t i = 0; i < count; i += kChains * kLanes)
    for (int chain = 0; chain < kChains; ++chain) best[chain] = max(load(scores + i + chain * kLanes), best[chain]);
  const Vec peak = splat(reduce_max(max(max(best[0], best[1]), max(best[2], best[3]))));
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weights = exp2_nonpositive(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  store(partials.total(query), total), store(partials.peak(query), peak);
}

struct Block {
  int64_t first_row, rows, kv_head;
  Indices trunk;
  Range seen_by_any, seen_by_all;
  // If it is split: its tasks, each of which leaves its partials in `parts`.
  int64_t first_task = 0, tasks = 1;
  float* parts = nullptr;

  Range segments() const { return {seen_by_any.first / kSegment, ceil_div(seen_by_any.end, kSegment)}; }
};

struct Task {
  const Block* block;
  Range segments;
};

struct Call {
  Matrix queries;
  const KvCache& cache;
  const TreeLayout& layout;
  const float* sinks;
  Matrix out;
  int64_t group = queries.columns / cache.head_size / cache.heads, partial_stride = Partials::stride_for(cache.head_size);

  Range seen_from(int64_t position) const { return {std::max<int64_t>(position + 1 - layout.window, 0), position + 1}; }
  int64_t head_of(const Block& block, int64_t query) const { return block.kv_head * group + query % group; }
  float* place_in(Matrix x, const Block& block, int64_t query) const {
    return x[block.first_row + query / group] + head_of(block, query) * cache.head_size;
  }
  Partials part(const Block& block, int64_t index, int64_t query = 0) const {
    return {{block.parts + (index * block.rows * group + query) * partial_stride, partial_stride}};
  }
  int64_t work(const Block& block, Range segments) const {
    return (block.seen_by_any & positions_in(segments)).size() * (block.rows * group + kReadQueries);
  }

  // Writes the outputs of `count` queries, from their whole softmaxes.
  template <class T>
  void finish(const Block& block, int64_t first, int64_t count, Partials whole) const {
    for (int64_t i = 0; i < count; ++i) {
      const float sink = sinks ? std::exp2(sinks[head_of(block, first + i)] * kLog2E - *whole.peak(i)) : 0;
      const float inverse = 1 / (reduce_sum(load(whole.total(i))) + sink);
      float* const to = place_in(out, block, first + i);
      for (int64_t at = 0; at < cache.head_size; at += 2 * kLanes) {
        const auto [low, high] = in_order<T>(load(whole[i] + at), load(whole[i] + at + kLanes));
        store(to + at, low * inverse), store(to + at + kLanes, high * inverse);
      }
    }
  }
};

// Where the tree divides two or more leaves: at the multiple of the highest power of two among them.
int64_t fork_of(Range leaves) {
  const int64_t last = leaves.end - 1;
  return last & -int64_t(std::bit_floor(uint64_t(leaves.first ^ last)));
}

template <class T>
class TaskRunner {
 public:
  // `next` is the task that this thread will most likely run next, if there is one.
  TaskRunner(const Call& call, const Task& task, const Task* next)
      : call_(call), task_(task), next_(next), block_(*task.block), size_(call.cache.head_size), count_(block_.rows * call.group),
        keys_(call.cache, call.cache.keys, block_.kv_head), values_(call.cache, call.cache.values, block_.kv_head) {
    const int64_t levels = std::bit_width(uint64_t(task.segments.size())) + 2, query_lines = ceil_div(size_, kSegment) * (count_ + 1);
    thread_local std::vector<Vec> memory;
    memory.resize(std::max<size_t>(memory.size(), ((query_lines + count_) * kLineSize + levels * count_ * call.partial_stride) / kLanes));
    queries_ = {{(float*)memory.data()}, count_ + 1};
    scores_ = queries_.lines.from(query_lines, 0);
  }

  void run(int64_t index) const {
    const float scale = kLog2E / std::sqrt(float(size_));
    for (int64_t query = 0; query < count_; ++query) {
      const float* const from = call_.place_in(call_.queries, block_, query);
      for (int64_t i = 0; i < size_; i += kLanes) store(queries_.from(query, i).data, load(from + i) * scale);
    }
    for (int64_t i = 0; i < size_; i += kLanes) store(queries_.from(count_, i).data, Vec{});
    const Partials stack{{scores_[count_], call_.partial_stride}};
    if (block_.tasks > 1) return reduce(task_.segments, call_.part(block_, index - block_.first_task), stack);
    reduce(task_.segments, stack, {stack.from(count_, 0)});
    call_.finish<T>(block_, 0, count_, stack);
  }

 private:
  void reduce(Range segments, Partials out, Partials stack) const {
    if (segments.size() == 1) return attend_to(segments.first, out);
    const int64_t fork = fork_of(segments);
    reduce({segments.first, fork}, out, stack);
    reduce({fork, segments.end}, stack, {stack.from(count_, 0)});
    out.merge(stack, count_);
  }

  static Indices trunk_in(const Block& block, int64_t segment) {
    return between(block.trunk, block.seen_by_any & positions_in({segment, segment + 1}));
  }

  Indices branch(int64_t row, Range positions) const {
    const int64_t start = block_.trunk.size();
    return between(call_.layout.branch(block_.first_row + row), {positions.first - start, positions.end - start});
  }

  void look_past(int64_t segment, int64_t work, Lookahead& ahead) const {
    if (segment + 1 < task_.segments.end) return ahead.start(keys_, trunk_in(block_, segment + 1), work);
    if (!next_) return;
    const HeadCache<T> keys(call_.cache, call_.cache.keys, next_->block->kv_head);
    ahead.start(keys, trunk_in(*next_->block, next_->segments.first), work);
  }

  void attend_to(int64_t segment, Partials out) const {
    const int64_t group = call_.group, trunk_length = block_.trunk.size();
    const Range reach = block_.seen_by_any & positions_in({segment, segment + 1});
    const auto seen = [&](int64_t row) { return call_.seen_from(call_.layout.positions[block_.first_row + row]) & reach; };
    const auto scores_at = [&](int64_t row, int64_t position) { return scores_.from(row * group, position - reach.first); };
    const Indices reached = trunk_in(block_, segment);
    const int64_t work = product_work(count_, reached.size(), size_);

    Lookahead ahead;
    ahead.start(values_, reached, work);
    score(count_, queries_, keys_, reached, scores_, ahead);
    ahead.finish();
    for (int64_t row = 0; row < block_.rows; ++row) {
      const Range own = seen(row), nodes = own & Range{trunk_length, own.end};
      if (nodes.size()) score(group, queries_.from(row * group), keys_, branch(row, nodes), scores_at(row, nodes.first), ahead);
    }
    for (int64_t row = 0; row < block_.rows; ++row) {
      const Range own = seen(row);
      for (int64_t i = 0, query = row * group; i < group; ++i, ++query) {
        exponentiate(scores_at(row, std::min(own.first, reach.end))[i], own.size(), out, query);
        for (float* sum = out[query]; sum < out.total(query); sum += kLanes) store(sum, Vec{});
      }
    }

    // A row must not touch other values even with a weight of zero, since one of them may be NaN.
    // So it takes those before and after the part of the trunk that all rows see by itself.
    look_past(segment, work, ahead);
    const auto gather_alone = [&](int64_t row, Range positions) {
      if (!positions.size()) return;
      const Lines weights = scores_at(row, positions.first);
      const Strided sums = out.from(row * group, 0);
      const Indices in_trunk = between(block_.trunk, positions);
      gather(group, weights, values_, in_trunk, sums, ahead);
      gather(group, weights.from(0, in_trunk.size()), values_, branch(row, positions), sums, ahead);
    };
    const Range shared = block_.seen_by_all & reach & Range{0, trunk_length};
    for (int64_t row = 0; row < block_.rows; ++row) gather_alone(row, seen(row) & Range{0, shared.first});
    if (shared.size()) gather(count_, scores_at(0, shared.first), values_, between(block_.trunk, shared), out, ahead);
    for (int64_t row = 0; row < block_.rows; ++row) gather_alone(row, seen(row) & Range{shared.first + shared.size(), reach.end});
    ahead.finish();
  }

  const Call& call_;
  const Task &task_, *const next_;
  const Block& block_;
  const int64_t size_, count_;
  const HeadCache<T> keys_, values_;
  Queries queries_;
  Lines scores_;
};

std::vector<Block> cut_into_blocks(const Call& call, int64_t max_queries) {
  const TreeLayout& layout = call.layout;
  std::vector<Block> blocks;
  for (size_t request = 0; request < layout.requests(); ++request) {
    const int64_t start = layout.row_starts[request], rows = layout.row_starts[request + 1] - start;
    const int64_t count = ceil_div(rows, std::max<int64_t>(1, max_queries / call.group));
    for (int64_t head = 0; head < call.cache.heads; ++head)
      for (int64_t i = 0; i < count; ++i) {
        const int64_t first = start + rows * i / count, height = start + rows * (i + 1) / count - first;
        const auto [lowest, highest] = std::ranges::minmax(layout.positions.subspan(first, height));
        const Range low = call.seen_from(lowest), high = call.seen_from(highest);
        blocks.push_back({first, height, head, layout.trunk(request), {low.first, high.end}, low & high});
      }
  }
  return blocks;
}

// Each block reads its keys anew, so they are made lower only if the threads have too few segments.
std::vector<Block> choose_blocks(const Call& call, int64_t threads) {
  for (int64_t max_queries = kMaxBlockQueries;; max_queries /= 2) {
    std::vector<Block> blocks = cut_into_blocks(call, max_queries);
    int64_t segments = 0;
    for (const Block& block : blocks) segments += block.segments().size();
    if (segments >= 3 * (threads - 1) || max_queries <= kMinBlockQueries) return blocks;
  }
}

// Adds the largest subtrees that are within `max_work`, or single segments.
void add_tasks(const Call& call, const Block& block, Range segments, int64_t max_work, std::vector<Task>& tasks) {
  if (segments.size() == 1 || call.work(block, segments) <= max_work) return tasks.push_back({&block, segments});
  const int64_t fork = fork_of(segments);
  add_tasks(call, block, {segments.first, fork}, max_work, tasks);
  add_tasks(call, block, {fork, segments.end}, max_work, tasks);
}

// Also tells each block which tasks are its own.
std::vector<Task> choose_tasks(const Call& call, int64_t threads, std::vector<Block>& blocks) {
  int64_t work = 0;
  for (const Block& block : blocks) work += call.work(block, block.segments());
  const int64_t max_work = threads == 1 ? work : std::max(work / (threads * kTasksPerThread), kUnsplitWork);
  std::vector<Task> tasks;
  for (Block& block : blocks) {
    block.first_task = tasks.size();
    add_tasks(call, block, block.segments(), max_work, tasks);
    block.tasks = tasks.size() - block.first_task;
  }
  return tasks;
}

void make_room_for_parts(const Call& call, std::vector<Block>& blocks) {
  const auto floats_of = [&](const Block& block) {
    return block.tasks > 1 ? block.tasks * block.rows * call.group * call.partial_stride : 0;
  };
  size_t floats = 0;
  for (const Block& block : blocks) floats += floats_of(block);
  thread_local std::vector<Vec> memory;
  memory.resize(std::max(memory.size(), floats / kLanes));
  float* unused = (float*)memory.data();
  for (Block& block : blocks) block.parts = std::exchange(unused, unused + floats_of(block));
}

// Merges one row's partials from the tasks that cover `segments`, the first of which is `part`. The
// result takes that one's place. Returns the part after the last.
int64_t merge_parts(const Call& call, const Task* tasks, int64_t row, Range segments, int64_t part) {
  if (tasks[part].segments.end == segments.end) return part + 1;
  const int64_t fork = fork_of(segments), later = merge_parts(call, tasks, row, {segments.first, fork}, part);
  const int64_t end = merge_parts(call, tasks, row, {fork, segments.end}, later), query = row * call.group;
  call.part(*tasks->block, part, query).merge(call.part(*tasks->block, later, query), call.group);
  return end;
}

}  // namespace

void attend(Matrix queries, const KvCache& cache, const TreeLayout& layout, const float* sinks, Matrix out) {
  check_layout(layout);
  check_indices(layout.trunk_slots.first(layout.trunk_starts.back()), cache.slots, "trunk slot");
  check_indices(layout.branch_slots, cache.slots, "branch slot");

  const Call call{queries, cache, layout, sinks, out};
  std::vector<Block> blocks = choose_blocks(call, num_threads());
  const std::vector<Task> tasks = choose_tasks(call, num_threads(), blocks);
  make_room_for_parts(call, blocks);
  std::vector<std::pair<const Block*, int64_t>> split_rows;
  for (const Block& block : blocks)
    for (int64_t row = 0; block.tasks > 1 && row < block.rows; ++row) split_rows.emplace_back(&block, row);

  with_kv_type(cache, [&]<class T>() {
    const int64_t count = tasks.size();
    parallel_for(
        count, [&](int64_t i) { TaskRunner<T>(call, tasks[i], i + 1 < count ? &tasks[i + 1] : nullptr).run(i); },
        [&](int64_t i) { return call.work(*tasks[i].block, tasks[i].segments); });
    if (split_rows.empty()) return;
    parallel_for(split_rows.size(), [&](int64_t i) {
      const auto [block, row] = split_rows[i];
      merge_parts(call, &tasks[block->first_task], row, block->segments(), 0);
      call.finish<T>(*block, row * call.group, call.group, call.part(*block, 0, row * call.group));
    });
  });
  std::fill(out[layout.row_starts.back()], out[out.rows], 0.f);
}

}  // namespace alula
