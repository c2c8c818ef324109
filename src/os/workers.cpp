#include "os/workers.hpp"

#include <dirent.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <memory>
#include <mutex>
#include <tonnage/error.hpp>
#include <vector>

#include "core/fork.hpp"
#include "os/affinity.hpp"
#include "os/cgroup.hpp"
#include "os/kernel_text.hpp"
#include "os/waiting.hpp"

namespace tonnage::os {
namespace {

constexpr const char* worker_name = "tonnage";
constexpr std::size_t disk_queue_depth = 16;

/// One call of `parallel_for`.
struct Loop {
  const std::function<void(std::size_t)>& task;
  std::size_t count;
  std::size_t max_helpers;
  std::size_t next = 0;
  std::size_t helpers = 0;
  std::exception_ptr error{};
  std::condition_variable helpers_left{};
  std::atomic<bool> has_failed = false;
  /// Set by a task that waits for a network, so that the caller's hooks run meanwhile.
  std::atomic<bool> is_waiting = false;

  bool wants_help() const { return next < count && helpers < max_helpers; }
};

class Workers {
 public:
  std::size_t size() const { return size_; }
  std::size_t size_for_disk() const { return size_for_disk_; }
  const CpuMask& affinity() const { return affinity_; }

  void run(Loop& loop) {
    std::unique_lock lock(mutex_);
    loops_.push_back(&loop);
    std::size_t wanted = 0;
    for (const Loop* each : loops_) {
      wanted += each->max_helpers;
    }
    wanted_ = std::max({wanted_, std::min(wanted, size_ - 1), loop.max_helpers});
    start_workers(lock);
    const bool wake_all = loop.max_helpers >= started_;
    lock.unlock();
    if (wake_all) {
      work_arrived_.notify_all();
    } else {
      for (std::size_t woken = 0; woken < loop.max_helpers; ++woken) {
        work_arrived_.notify_one();
      }
    }
    lock.lock();
    while (loop.next < loop.count) {
      run_next(loop, lock);
    }
    std::erase(loops_, &loop);
    while (!loop.helpers_left.wait_for(lock, poll_interval, [&] { return loop.helpers == 0; })) {
      if (!loop.error && loop.is_waiting.exchange(false)) {
        run_unlocked(loop, lock, WaitHook::poll);
      }
    }
  }

 private:
  /// Starts two of those that are wanted. Each starts two more, so the caller is soon at work. If
  /// the system refuses a thread, those that exist do the work.
  void start_workers(std::unique_lock<std::mutex>& lock) {
    for (int turn = 0; turn < 2 && started_ < wanted_; ++turn) {
      ++started_;
      lock.unlock();
      const int error = start_thread(worker_name, [this] { serve(); });
      lock.lock();
      started_ -= error != 0 ? 1 : 0;
    }
  }

  static void run_next(Loop& loop, std::unique_lock<std::mutex>& lock) {
    const WaitHook hook([&loop] {
      loop.is_waiting = true;
      if (loop.has_failed) {
        throw CancelledError("another task has failed");
      }
    });
    run_unlocked(loop, lock, [&loop, index = loop.next++] { loop.task(index); });
  }

  template <class Step>
  static void run_unlocked(Loop& loop, std::unique_lock<std::mutex>& lock, const Step& step) {
    lock.unlock();
    try {
      step();
      lock.lock();
    } catch (...) {
      lock.lock();
      loop.has_failed = true;
      loop.next = loop.count;
      if (!loop.error) {
        loop.error = std::current_exception();
      }
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    start_workers(lock);
    while (true) {
      const auto found = std::find_if(loops_.begin(), loops_.end(), std::mem_fn(&Loop::wants_help));
      if (found == loops_.end()) {
        work_arrived_.wait(lock);
        continue;
      }
      Loop& loop = **found;
      std::rotate(found, found + 1, loops_.end());
      ++loop.helpers;
      run_next(loop, lock);
      if (--loop.helpers == 0) {
        loop.helpers_left.notify_one();
      }
    }
  }

  const CpuMask affinity_ = process_affinity();
  const std::size_t size_ = choose_thread_count(affinity_, read_cgroup_limits().cpus);
  const std::size_t size_for_disk_ =
      thread_count_is_set() ? size_ : std::max(size_, disk_queue_depth);
  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::vector<Loop*> loops_;
  std::size_t wanted_ = 0;
  std::size_t started_ = 0;
};

Workers& workers() { return detail::of_this_process<Workers>(); }

void run_loop(std::size_t count, std::size_t width, const std::function<void(std::size_t)>& task) {
  const std::size_t threads = std::min(count, width);
  if (threads <= 1) {
    for (std::size_t index = 0; index < count; ++index) {
      task(index);
    }
    return;
  }
  Loop loop{task, count, threads - 1};
  workers().run(loop);
  if (loop.error) {
    std::rethrow_exception(loop.error);
  }
}

}  // namespace

void parallel_for_disk(std::size_t count, std::size_t width,
                       const std::function<void(std::size_t)>& task) {
  run_loop(count, std::min(width, workers().size_for_disk()), task);
}

bool other_threads_run() {
  const std::unique_ptr<DIR, int (*)(DIR*)> tasks(opendir("/proc/self/task"), closedir);
  if (!tasks) {
    return true;
  }
  const std::string own = std::to_string(gettid());
  const std::string worker = std::string("(") + worker_name + ") ";
  while (const dirent* const task = readdir(tasks.get())) {  // NOLINT(*-mt-unsafe)
    if (const std::string id = task->d_name; id != own && id[0] != '.') {
      const std::string status = read_kernel_text("/proc/self/task/" + id + "/stat");
      if (status.find(") R ") != std::string::npos && status.find(worker) == std::string::npos) {
        return true;
      }
    }
  }
  return false;
}

int start_thread(const char* name, std::function<void()> run) {
  using Start = std::function<void()>;
  const CpuMask& affinity = workers().affinity();
  std::unique_ptr<Start> start(new (std::nothrow) Start(std::move(run)));
  pthread_attr_t attributes;
  int error = start ? pthread_attr_init(&attributes) : ENOMEM;
  if (error != 0) {
    return error;
  }
  const auto entry = [](void* given) -> void* {
    (*std::unique_ptr<Start>(static_cast<Start*>(given)))();
    return nullptr;
  };
  sigset_t signals;
  pthread_t thread{};
  const auto succeeds = [&](int result) { return (error = result) == 0; };
  if (succeeds(sigfillset(&signals)) && succeeds(sigdelset(&signals, SIGSEGV)) &&
      succeeds(sigdelset(&signals, SIGBUS)) &&
      succeeds(pthread_attr_setsigmask_np(&attributes, &signals)) &&
      succeeds(pthread_attr_setaffinity_np(&attributes, sizeof(affinity), affinity.data())) &&
      succeeds(pthread_create(&thread, &attributes, entry, start.get()))) {
    static_cast<void>(start.release());                   // NOLINT(*-unused-return-value)
    static_cast<void>(pthread_setname_np(thread, name));  // Only a label for debuggers.
    static_cast<void>(pthread_detach(thread));            // It can't fail for a new thread.
  }
  pthread_attr_destroy(&attributes);
  return error;
}

}  // namespace tonnage::os

namespace tonnage::detail {

std::size_t thread_count() { return os::workers().size(); }

void parallel_for(std::size_t count, std::size_t width,
                  const std::function<void(std::size_t)>& task) {
  os::run_loop(count, std::min(width, thread_count()), task);
}

}  // namespace tonnage::detail
