// Choosing tokens from logits, without ever sorting the vocabulary.
#include "kernels.h"
#include "noise.h"
#include "thread_pool.h"

namespace alula {
namespace {

using Logits = std::span<const float>;

Logits row_of(Matrix logits, int64_t row) { return {logits[row], size_t(logits.columns)}; }

// The largest logit, or NaN if there is a NaN among them.
float peak_of(Logits logits) {
  IntVec invalid{};
  for (size_t i = 0; i < logits.size(); i += kLanes) {
    const Vec values = load_upto(&logits[i], logits.size() - i);
    invalid |= values != values;
  }
  if (reduce_sum(__builtin_convertvector(invalid, Vec)) != 0) return NAN;
  return max_of(logits.data(), logits.size());
}

struct Tally {
  float count, mass;  // mass is relative to the likeliest token's
};

Tally tally_above(Logits logits, float floor, float peak, float temperature) {
  Vec count{}, mass{};
  for (size_t i = 0; i < logits.size(); i += kLanes) {
    const Vec values = load_upto(&logits[i], logits.size() - i, -INFINITY);
    count += values > floor ? splat(1) : Vec{};
    mass += values > floor ? exp_nonpositive((values - peak) / temperature) : Vec{};
  }
  return {reduce_sum(count), reduce_sum(mass)};
}

constexpr int64_t kStretch = 4 * kLanes;

bool has_any_above(const float* stretch, float floor) {
  IntVec above{};
  for (int i = 0; i < kStretch; i += kLanes) above |= load(stretch + i) > floor;
  return fold((BitVec)above, [](BitVec a, BitVec b) { return a | b; })[0];
}

int64_t first_best(Logits logits) {
  const float peak = peak_of(logits);
  return std::isfinite(peak) ? std::find(logits.begin(), logits.end(), peak) - logits.begin() : -1;
}

// The filters keep the tokens above some threshold. A winner that falls short of it shows that all
// tokens up to its logit do, so the draw is repeated, with the same noise, among those above.
int64_t draw(Logits logits, const float* filters, const Noise& noise) {
  const float temperature = filters[0], top_k = filters[1], top_p = filters[2], min_p = filters[3];
  if (temperature == 0) return first_best(logits);
  const float peak = peak_of(logits);
  if (!std::isfinite(peak)) return -1;
  const float nucleus = top_p < 1 ? top_p * tally_above(logits, -INFINITY, peak, temperature).mass : INFINITY;
  const float min_score = std::log(min_p);

  for (float floor = -INFINITY;;) {
    int64_t winner = -1;
    float best = -INFINITY;
    BitVec tokens;
    for (int lane = 0; lane < kLanes; ++lane) tokens[lane] = lane;
    for (size_t first = 0; first < logits.size(); first += kLanes, tokens += kLanes) {
      const Vec values = load_upto(&logits[first], logits.size() - first, -INFINITY);
      const Vec scores = (values - peak) / temperature;
      const BitVec bits = noise.bits(tokens);
      const Vec hopes = (values > floor) & (scores >= min_score) ? scores + Noise::bound(bits) : splat(-INFINITY);
      if (reduce_max(hopes) <= best) [[likely]] continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (hopes[lane] <= best) continue;
        if (const float noisy = scores[lane] + Noise::gumbel(bits[lane]); noisy > best) best = noisy, winner = first + lane;
      }
    }
    if (winner < 0 || logits[winner] == peak) return winner;
    floor = logits[winner];
    const Tally likelier = tally_above(logits, floor, peak, temperature);
    if (likelier.count < top_k && likelier.mass < nucleus) return winner;
  }
}

}  // namespace

void top_of_row(Logits values, float temperature, std::span<float> best, int64_t* ids) {  // `best` holds logits until the end
  const int64_t count = best.size(), width = values.size();
  for (int64_t first = 0; first < width; first += kStretch) {
    const int64_t end = std::min(first + kStretch, width);
    if (first >= count && end - first == kStretch && !has_any_above(&values[first], best[count - 1])) continue;
    for (int64_t token = first; token < end; ++token) {
      if (token >= count && !(values[token] > best[count - 1])) [[likely]] continue;
      int64_t place = std::min(token, count - 1);
      for (; place > 0 && values[token] > best[place - 1]; --place) best[place] = best[place - 1], ids[place] = ids[place - 1];
      best[place] = values[token], ids[place] = token;
    }
  }
  const float peak = best[0], sharpness = 1 / temperature;
  Vec mass{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec own = load_upto(&values[i], width - i, -INFINITY);
    mass += own == -INFINITY ? Vec{} : exp_nonpositive((own - peak) * sharpness);
  }
  const float total = reduce_sum(mass);
  for (float& value : best) value = std::min(std::exp((value - peak) * sharpness) / total, 1.f);
}

void top_tokens(Matrix logits, float temperature, Matrix probs, int64_t* token_ids) {
  parallel_for(logits.rows, [&](int64_t row) {
    top_of_row(row_of(logits, row), temperature, {probs[row], size_t(probs.columns)}, token_ids + row * probs.columns);
  });
}

void best_token(Matrix logits, int64_t* token_ids) {
  parallel_for(logits.rows, [&](int64_t row) { token_ids[row] = first_best(row_of(logits, row)); });
}

void sample(Matrix logits, Matrix filters, const int64_t* counters, int64_t* token_ids) {
  parallel_for(logits.rows, [&](int64_t row) {
    token_ids[row] = draw(row_of(logits, row), filters[row], Noise(counters[2 * row], counters[2 * row + 1]));
  });
}

}  // namespace alula
