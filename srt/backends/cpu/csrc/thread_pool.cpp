// Each thread starts on its own run of consecutive tasks, which keeps its reads sequential and on
// its NUMA node, and then takes from the ends of others'. A loop ends with its last task. So nobody
// waits for a thread that is slow, asleep or has lost its core, unless it is in the middle of a task.
#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>

#include "prefetch.h"

#if defined(__linux__)
#include <sched.h>
#endif

namespace alula {
namespace {

// Spans the gaps between the ops of a pass. A longer spin would starve the other processes.
constexpr auto kSpinTime = std::chrono::microseconds(300);

struct alignas(64) {
  std::atomic<const std::byte*> start;
  std::atomic<int64_t> bytes;
} expected;  // the two may not belong together, which can only waste a fetch

// One thread's part in fetching the expected weights.
class HeadStart {
 public:
  HeadStart(int self, int threads) : self_(self), threads_(threads) {}

  // A line of each of several pages. Returns false once it has all that it wants.
  bool fetch_some() {
    if (const std::byte* const start = expected.start.load(std::memory_order_relaxed); start != start_) start_ = start, fetched_ = 0;
    const int64_t share = expected.bytes.load(std::memory_order_relaxed) / threads_;
    if (fetched_ >= std::min(share, kMaxBytes)) return false;
    const int64_t within = fetched_ % (kInterleavedPages * kPage), first = self_ * share + fetched_ - within + within / kInterleavedPages;
    for (int page = 0; page < kInterleavedPages; ++page) __builtin_prefetch((const void*)(uintptr_t(start_) + first + page * kPage), 0, 2);
    fetched_ += kInterleavedPages * 64;
    return true;
  }

 private:
  static constexpr int64_t kMaxBytes = 256 << 10;  // so that it stays in L2
  int self_, threads_;
  const std::byte* start_ = nullptr;
  int64_t fetched_ = 0;
};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(const Condition& done, HeadStart& head_start) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; !done(); ++spins) {
    if (!head_start.fetch_some()) relax();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

// If the system refuses, as after a change of the cpuset, the thread runs where it did.
void keep_this_thread_on([[maybe_unused]] const std::vector<int>& cpus) {
#if defined(__linux__)
  cpu_set_t sets[8] = {};  // as many CPUs as Linux supports
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof sets, sets);
  if (!cpus.empty()) sched_setaffinity(0, sizeof sets, sets);
#endif
}

// Where threads sleep until an atomic changes. Waking costs nothing while none does.
class Sleepers {
 public:
  template <class Condition>
  void sleep_until(const Condition& done) {
    std::unique_lock lock(mutex_);
    ++count_;
    wake_.wait(lock, done);
    --count_;
  }

  void wake(bool all) {
    if (count_ == 0) return;
    mutex_.lock(), mutex_.unlock();  // lets one that has found no change fall asleep
    all ? wake_.notify_all() : wake_.notify_one();
  }

 private:
  alignas(64) std::atomic<int> count_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// A run of tasks. Both ends are in one word, so a thread that comes late claims either nothing, or
// a task of the loop that is running by then.
class alignas(64) Share {
 public:
  void assign(uint64_t first, uint64_t end) { ends_.store(end << 32 | first, std::memory_order_release); }

  // Another thread takes the last task, since the owner is already fetching for the first.
  std::optional<uint32_t> claim(bool is_owner) {
    for (uint64_t ends = ends_.load(std::memory_order_relaxed); uint32_t(ends) < ends >> 32;)
      if (ends_.compare_exchange_weak(ends, is_owner ? ends + 1 : ends - (1ull << 32), std::memory_order_acquire))
        return is_owner ? uint32_t(ends) : uint32_t(ends >> 32) - 1;
    return std::nullopt;
  }

 private:
  std::atomic<uint64_t> ends_ = 0;
};

class ThreadPool {
 public:
  ThreadPool(int size, bool spins, std::vector<std::vector<int>> affinities) : shares_(size), spins_(spins), callers_start_(0, size) {
    affinities.resize(size);
    for (int self = 1; self < size; ++self)
      threads_.emplace_back([this, self, cpus = affinities[self]] { keep_this_thread_on(cpus), serve(self); });
  }

  ~ThreadPool() {
    stopping_ = true;
    helpers_.wake(true);
    for (auto& thread : threads_) thread.join();
  }

  void run(const Loop& loop) {
    loop_ = loop;
    unfinished_ = loop.count;
    const int64_t size = shares_.size();
    const auto start = [&](int64_t thread) { return (loop.count * thread + size - 1) / size; };
    for (int64_t i = 0; i < size; ++i) shares_[i].assign(start(i), start(i + 1));
    ++loops_;
    helpers_.wake(false);  // which wakes the others, while this thread works
    work(0, false);
    wait(caller_, callers_start_, [&] { return unfinished_ == 0; });
  }

 private:
  // Returns whether it slept.
  template <class Condition>
  bool wait(Sleepers& sleepers, HeadStart& head_start, const Condition& done) {
    if (done() || (spins_ && spin_until(done, head_start))) return false;
    sleepers.sleep_until(done);
    return true;
  }

  void work(size_t self, bool wakes_others) {
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[self + offset - (self + offset < shares_.size() ? 0 : shares_.size())];
      int64_t finished = 0;
      for (; const auto task = share.claim(offset == 0); ++finished) {
        if (std::exchange(wakes_others, false)) helpers_.wake(spins_);
        loop_.run(loop_.body, *task);
      }
      if (finished && (unfinished_ -= finished) == 0) return caller_.wake(false);
    }
  }

  void serve(int self) {
    HeadStart head_start(self, shares_.size());
    for (uint64_t seen = 0; !stopping_;) {
      const bool slept = wait(helpers_, head_start, [&] { return loops_ != seen || stopping_; });
      seen = loops_;
      work(self, slept);
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  const bool spins_;
  // Each on its own cache line, since threads spin on them.
  alignas(64) HeadStart callers_start_;
  alignas(64) Loop loop_{};
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<uint64_t> loops_ = 0;
  std::atomic<bool> stopping_ = false;
  Sleepers helpers_, caller_;
};

// One for the process, as there is one set of cores.
std::mutex pool_mutex;
std::unique_ptr<ThreadPool> pool;
std::atomic<int> pool_size = 1;
std::optional<std::vector<std::vector<int64_t>>> task_log;

}  // namespace

void set_num_threads(int count, int cpus, const std::vector<std::vector<int>>& affinities) {
  if (count < 1) throw std::invalid_argument("there must be at least one thread");
  std::lock_guard lock(pool_mutex);
  pool = count > 1 ? std::make_unique<ThreadPool>(count, count <= cpus, affinities) : nullptr;
  pool_size = count;
}

void expect_weights(std::span<const std::byte> weights) {
  expected.bytes.store(weights.size(), std::memory_order_relaxed);
  expected.start.store(weights.data(), std::memory_order_relaxed);
}

int num_threads() { return pool_size; }

void run_tasks(const Loop& loop) {
  if (loop.count > UINT32_MAX) throw std::length_error("a loop has too many tasks");
  std::lock_guard lock(pool_mutex);
  if (task_log) {
    auto& sizes = task_log->emplace_back();
    for (int64_t task = 0; task < loop.count; ++task) sizes.push_back(loop.size(loop.size_of, task));
  }
  if (pool && loop.count > 1) return pool->run(loop);
  for (int64_t task = 0; task < loop.count; ++task) loop.run(loop.body, task);
}

void start_task_log() {
  std::lock_guard lock(pool_mutex);
  task_log.emplace();
}

std::vector<std::vector<int64_t>> stop_task_log() {
  std::lock_guard lock(pool_mutex);
  return std::exchange(task_log, std::nullopt).value();
}

}  // namespace alula
