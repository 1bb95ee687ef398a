// A mixture of experts: routing, and the gated MLPs of the experts in use.
//
// The (row, expert) pairs are sorted by expert and cut into *groups*, each of one expert. As many
// groups as stay in the threads' caches make a *wave*, which takes each stage together: a pass of a few rows is
// one wave, and so has two long streams of weights. A row's experts are added in the order of
// their numbers.
#include <numeric>
#include <vector>

#include "panels.h"

namespace alula {
namespace {

constexpr int64_t kGroupRows = 56;  // whole tiles in both products
constexpr int64_t kTaskElements = 8 << 10;  // worth handing to another core
constexpr int64_t kReadRows = 8;            // reading weights from memory takes as long as this many rows' products

struct Choice {
  int64_t row, expert;
  float weight;
};

// Fills in a row's `top_k` choices. A NaN counts as the best score, so that it shows in the result.
void route(Matrix scores, int64_t row, int64_t top_k, bool rescale, Choice* best) {
  for (int64_t expert = 0; expert < scores.columns; ++expert) {
    const float score = std::isnan(scores[row][expert]) ? INFINITY : scores[row][expert];
    if (expert >= top_k && score <= best[top_k - 1].weight) continue;
    int64_t rank = std::min(expert, top_k - 1);
    for (; rank > 0 && score > best[rank - 1].weight; --rank) best[rank] = best[rank - 1];
    best[rank] = {row, expert, score};
  }
  const float peak = best[0].weight;
  float total = 0;
  for (int64_t rank = 0; rank < top_k; ++rank) total += best[rank].weight = std::exp(best[rank].weight - peak);
  if (!rescale) {
    Vec sums{};
    for (int64_t i = 0; i < scores.columns; i += kLanes)
      sums += exp_nonpositive(load_upto(scores[row] + i, scores.columns - i, -INFINITY) - peak);
    total = reduce_sum(sums);
  }
  for (int64_t rank = 0; rank < top_k; ++rank) best[rank].weight /= total;
}

struct Group {
  int64_t expert, first, rows;  // among the sorted choices
};

std::vector<Group> sort_into_groups(std::vector<Choice>& choices, int64_t experts) {
  std::vector<int64_t> starts(experts + 1);
  for (const Choice& choice : choices) ++starts[choice.expert + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Group> groups;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int64_t rows = starts[expert + 1] - starts[expert], count = ceil_div(rows, kGroupRows);
    for (int64_t i = 0; i < count; ++i)
      groups.push_back({expert, starts[expert] + rows * i / count, rows * (i + 1) / count - rows * i / count});
  }
  std::vector<Choice> sorted(choices.size());
  for (const Choice& choice : choices) sorted[starts[choice.expert]++] = choice;
  choices = std::move(sorted);
  return groups;
}

template <class T>
T* room_for(std::vector<Vec>& memory, int64_t count) {
  memory.resize(std::max<size_t>(memory.size(), ceil_div(count * sizeof(T), sizeof(Vec))));
  return (T*)memory.data();
}

// For a wave's products. Rows that lie a power of two apart would evict each other.
Matrix padded_matrix(std::vector<Vec>& memory, int64_t rows, int64_t outputs) {
  const int64_t columns = round_up(outputs, kPanelWidth) + kLanes;
  return {room_for<float>(memory, rows * columns), rows, columns};
}

// One matrix of each of a wave's experts, with their rows as the products read them.
class Stage {
 public:
  Stage(std::span<const Group> wave, const Experts& experts) : wave_(wave), experts_(experts) {
    for (const Group& group : wave) row_bytes_ = std::max(row_bytes_, experts[group.expert]->row_bytes());
    row_bytes_ = round_up(row_bytes_, sizeof(Vec));
    thread_local std::vector<Vec> memory;
    tiles_ = room_for<std::byte>(memory, (wave.back().first + wave.back().rows - wave[0].first) * row_bytes_);
  }

  // Has put(product, choice, to, stride) write each row's pieces into its tile.
  template <class Put>
  void fill(const Put& put) const {
    struct Tile {
      const Group* group;
      int64_t start, rows;
    };
    std::vector<Tile> tiles;
    for (const Group& group : wave_)
      for (int64_t tile = 0, count = ceil_div(group.rows, experts_[group.expert]->tile_rows); tile < count; ++tile)
        tiles.push_back({&group, group.rows * tile / count, group.rows * (tile + 1) / count - group.rows * tile / count});
    const auto fill_tile = [&](int64_t index) {
      const auto [group, start, rows] = tiles[index];
      const Product& product = *experts_[group->expert];
      std::byte* const to = tiles_of(*group) + start * product.row_bytes();
      for (int64_t row = 0; row < rows; ++row)
        put(product, group->first + start + row, to + row * product.piece_bytes, rows * product.piece_bytes);
    };
    parallel_for(tiles.size(), fill_tile, [&](int64_t index) { return tiles[index].rows; });
  }

  // out: [the wave's choices, at least the outputs]
  void multiply(Matrix out) const {
    const Product& any = *experts_[wave_[0].expert];
    const int64_t panels = ceil_div(any.outputs, kPanelWidth);
    const int64_t per_task = std::max<int64_t>(1, kTaskBytes / any.panel_bytes), tasks = ceil_div(panels, per_task);
    const auto run = [&](int64_t task) {
      const size_t index = task / tasks;
      const Group &group = wave_[index], &next = wave_[std::min(index + 1, wave_.size() - 1)];
      const Product &product = *experts_[group.expert], &following = *experts_[next.expert];
      const Matrix own{out[group.first - wave_[0].first], group.rows, out.columns};
      const int64_t first = task % tasks * per_task;
      for (int64_t panel = first; panel < std::min(first + per_task, panels); ++panel)
        product.multiply(tiles_of(group), panel, panel + 1 < panels ? product.panel(panel + 1) : following.panel(0), own);
    };
    parallel_for(wave_.size() * tasks, run, [&](int64_t task) { return std::max(wave_[task / tasks].rows, kReadRows); });
  }

 private:
  std::byte* tiles_of(const Group& group) const { return tiles_ + (group.first - wave_[0].first) * row_bytes_; }

  std::span<const Group> wave_;
  const Experts& experts_;
  int64_t row_bytes_ = 0;
  std::byte* tiles_;
};

void copy_pieces(const Product& product, const std::byte* from, std::byte* to, int64_t stride) {
  const int64_t pieces = product.pieces, size = product.piece_bytes;
  for (int64_t piece = 0; piece < pieces; ++piece, from += size, to += stride)
    for (int64_t i = 0; i < size; i += Product::kPieceUnit) std::memcpy(to + i, from + i, Product::kPieceUnit);
}

// biases: [experts, width], or null
void add_expert_bias(float* row, const float* biases, int64_t expert, int64_t width) {
  if (!biases) return;
  for (int64_t i = 0; i < width; ++i) row[i] += biases[expert * width + i];
}

// out[a choice's row] += its weight * its row of `results` with its bias, for each choice in turn.
void add_weighted(std::span<const Choice> choices, Matrix results, const float* biases, Matrix out) {
  const int64_t tasks = std::min(ceil_div(choices.size() * out.columns, 2 * kTaskElements), out.rows);
  parallel_for(tasks, [&](int64_t task) {
    const int64_t first = out.rows * task / tasks, end = out.rows * (task + 1) / tasks;
    thread_local std::vector<int64_t> memory;
    memory.resize(std::max(memory.size(), choices.size()));
    int64_t *const own = memory.data(), count = 0;
    for (size_t choice = 0; choice < choices.size(); ++choice)
      if (first <= choices[choice].row && choices[choice].row < end) own[count++] = choice;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t next = own[std::min(i + 1, count - 1)];
      add_expert_bias(results[own[i]], biases, choices[own[i]].expert, out.columns);
      const Vec weight = splat(choices[own[i]].weight);
      const float *const result = results[own[i]], *const next_result = results[next], *const next_total = out[choices[next].row];
      float* const total = out[choices[own[i]].row];
      for (int64_t at = 0, left = out.columns; left > 0; at += kLanes, left -= kLanes) {
        __builtin_prefetch(next_result + at), __builtin_prefetch(next_total + at, 1);
        store_upto(total + at, left, fma(weight, load(result + at), load_upto(total + at, left)));
      }
    }
  });
}

}  // namespace

void experts(Matrix x, Matrix scores, const Experts& gate_up, const Experts& down, int64_t top_k, bool rescale,
             const ExpertVariant& variant, Matrix out) {
  thread_local std::vector<Vec> rounded_memory, wide_memory, result_memory;
  // Rows are rounded once, for all the experts that read them as the first does.
  const Product& usual = *gate_up[0];
  std::byte* const rounded = room_for<std::byte>(rounded_memory, x.rows * usual.row_bytes());
  std::vector<Choice> choices(x.rows * top_k);
  const int64_t per_task = ceil_div(kTaskElements, x.columns);
  parallel_for(ceil_div(x.rows, per_task), [&](int64_t task) {
    for (int64_t row = task * per_task; row < std::min(x.rows, (task + 1) * per_task); ++row) {
      route(scores, row, top_k, rescale, &choices[row * top_k]);
      usual.round(x[row], rounded + row * usual.row_bytes(), usual.piece_bytes);
      std::fill(out[row], out[row + 1], 0.f);
    }
  });
  if (variant.scales)
    for (Choice& choice : choices) choice.weight *= variant.scales[choice.expert];
  const std::vector<Group> groups = sort_into_groups(choices, scores.columns);

  const int64_t width = down[0]->inputs;
  const int64_t wave_rows = std::min<int64_t>(kGroupRows * std::max(2, num_threads() / 2), choices.size());
  const Matrix wide = padded_matrix(wide_memory, wave_rows, 2 * width), results = padded_matrix(result_memory, wave_rows, out.columns);
  for (size_t begin = 0, end = 0; begin < groups.size(); begin = end) {
    int64_t rows = 0;
    while (end < groups.size() && rows + groups[end].rows <= wave_rows) rows += groups[end++].rows;
    const auto wave = std::span(groups).subspan(begin, end - begin);

    const Stage widen(wave, gate_up);
    widen.fill([&](const Product& product, int64_t choice, std::byte* to, int64_t stride) {
      const int64_t row = choices[choice].row;
      if (product.rounds_like(usual)) return copy_pieces(product, rounded + row * usual.row_bytes(), to, stride);
      product.round(x[row], to, stride);
    });
    widen.multiply(wide);

    const Stage narrow(wave, down);
    narrow.fill([&](const Product& product, int64_t choice, std::byte* to, int64_t stride) {
      float* const gates = wide[choice - wave[0].first];
      add_expert_bias(gates, variant.gate_up_bias, choices[choice].expert, 2 * width);
      gate_row(gates, gates + width, width, variant.activation, gates);
      product.round(gates, to, stride);
    });
    narrow.multiply(results);
    add_weighted(std::span(choices).subspan(wave[0].first, rows), results, variant.down_bias, out);
  }
}

}  // namespace alula
