// Threads: OpenMP where the build has it, so that torch's pool is shared, and std::thread otherwise.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace sf {

// Runs body(worker) once for each worker in 0..workers-1, on up to that many threads. Workers must not wait for each
// other. One worker never touches the thread pool, which would hang in a forked process.
template <class Body>
void parallel_workers(int64_t workers, Body&& body) {
  if (workers <= 1) return body(int64_t{0});
  std::exception_ptr failure;
  std::mutex failure_lock;
  const auto run = [&](int64_t worker) {
    try {
      body(worker);
    } catch (...) {
      const std::lock_guard<std::mutex> hold(failure_lock);
      failure = std::current_exception();
    }
  };
#ifdef _OPENMP
#pragma omp parallel for num_threads(static_cast<int>(workers)) schedule(static, 1)
  for (int worker = 0; worker < static_cast<int>(workers); ++worker) run(worker);
#else
  std::vector<std::thread> threads;
  threads.reserve(static_cast<size_t>(workers));
  for (int64_t worker = 1; worker < workers; ++worker) {
    try {
      threads.emplace_back(run, worker);
    } catch (const std::system_error&) {
      run(worker);
    }
  }
  run(0);
  for (std::thread& thread : threads) thread.join();
#endif
  if (failure) std::rethrow_exception(failure);
}

// Runs body(begin, end) over 0..count in pieces of `grain`, handed out as threads come free.
template <class Body>
void parallel_for(int64_t count, int64_t grain, int64_t threads, Body&& body) {
  std::atomic<int64_t> next{0};
  parallel_workers(std::min(threads, (count + grain - 1) / grain), [&](int64_t) {
    for (int64_t begin; (begin = next.fetch_add(grain)) < count;) body(begin, std::min(begin + grain, count));
  });
}

}  // namespace sf
