#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace alula {

// Threads that outnumber the `cpus` that the process may use sleep instead of spinning. `affinities`
// is empty, or lists each thread's CPUs. Thread 0 is whichever calls a kernel, and is never moved.
void set_num_threads(int count, int cpus, const std::vector<std::vector<int>>& affinities);

// It may decide how work is cut into tasks, but never the order of a sum.
int num_threads();

// The weights of a later loop. A thread that waits fetches the start of its share meanwhile, so memory
// stays busy through the small ops between two products.
void expect_weights(std::span<const std::byte> weights);

struct Loop {
  int64_t count;
  const void *body, *size_of;
  void (*run)(const void* body, int64_t task);
  int64_t (*size)(const void* size_of, int64_t task);
};

void run_tasks(const Loop& loop);

// Runs body(0) to body(count - 1), each on some thread. A body must not throw or nest.
// size_of(task) is its work, in any unit, and is asked only for the log.
template <class Body, class Size>
void parallel_for(int64_t count, const Body& body, const Size& size_of) {
  run_tasks({count, &body, &size_of, [](const void* f, int64_t task) { (*static_cast<const Body*>(f))(task); },
             [](const void* f, int64_t task) -> int64_t { return (*static_cast<const Size*>(f))(task); }});
}

// For tasks that are about equal.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  parallel_for(count, body, [](int64_t) { return 1; });
}

// The sizes of the tasks of each loop in between. They show the balance on cores that are not at hand.
void start_task_log();
std::vector<std::vector<int64_t>> stop_task_log();

}  // namespace alula
