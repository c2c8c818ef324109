#include "transfer/job.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/process.hpp>

#include "core/backend.hpp"
#include "core/fork.hpp"
#include "os/workers.hpp"

namespace tonnage::transfer {

using namespace std::chrono_literals;

struct JobState : detail::Immovable {
  explicit JobState(JobRequest given)
      : request(std::move(given)), done(request.progress.done), total(request.progress.total) {}
  ~JobState() { report_uncollected(); }

  void report_uncollected() noexcept;

  JobRequest request;
  std::function<void(const Report&)> work;
  const pid_t process = getpid();
  std::atomic<std::size_t> done;
  std::atomic<std::size_t> total;
  std::atomic<bool> is_cancelled = false;
  std::atomic<bool> is_collected = false;
  /// Set under the mutex, after `error`.
  std::atomic<bool> has_ended = false;
  std::exception_ptr error;
  std::mutex mutex;
  std::condition_variable ended;
  WarningHandler on_uncollected;
};

namespace {

/// Further jobs wait their turn, rather than take a thread each.
constexpr std::size_t max_running_jobs = 128;
constexpr std::chrono::duration<double> longest_wait = std::chrono::years(100);

thread_local const JobState* running_here = nullptr;

/// A forked child doesn't answer for its parent's saves.
std::atomic<pid_t> process_that_lost_a_save = 0;

/// glibc lets an exit handler call `exit`: the remaining handlers run, and the new status counts.
void finish_jobs_at_exit(int status, void* /*unused*/) {
  detail::finish_jobs();
  if (status == 0 && detail::has_lost_a_save()) {
    std::fputs("tonnage: a save in the background has failed, so the exit status is 1\n", stderr);
    std::exit(1);  // NOLINT(*-mt-unsafe)
  }
}

/// The process's jobs, from their start until their threads have let go of them.
class Jobs {
 public:
  void start(const std::shared_ptr<JobState>& job) {
    const std::lock_guard lock(mutex_);
    watch_exit();
    std::list<std::shared_ptr<JobState>> entry{job};
    if (threads_ < max_running_jobs) {
      if (const int error = os::start_thread("tonnage job", [this] { serve(); }); error == 0) {
        ++threads_;
      } else if (threads_ == 0) {
        throw SystemError(job->request.what + " can't get a thread", error);
      }
    }
    entries_.splice(entries_.end(), entry);
    ++waiting_;
  }

  void remember_failure(const std::shared_ptr<JobState>& job) {
    const std::lock_guard lock(mutex_);
    watch_exit();
    std::erase_if(failed_, std::mem_fn(&std::weak_ptr<JobState>::expired));
    failed_.push_back(job);
  }

  bool has_earlier_save(const std::string& checkpoint) {
    const std::lock_guard lock(mutex_);
    for (const auto& job : entries_) {
      if (job.get() == running_here) {
        break;
      }
      if (job != nullptr && job.get() != exiting_ && job->request.saves_to == checkpoint &&
          !job->has_ended) {
        return true;
      }
    }
    return false;
  }

  void finish() {
    std::unique_lock lock(mutex_);
    for (const auto& job : entries_) {
      if (job != nullptr && job->request.saves_to.empty() && !job->request.is_part) {
        job->is_cancelled = true;
      }
    }
    exiting_ = running_here;  // A job's own callback may be what exits, and then it never ends.
    changed_.wait(lock, [&] { return entries_.size() <= (running_here != nullptr ? 1U : 0U); });
    const std::list<std::weak_ptr<JobState>> failed = std::move(failed_);
    lock.unlock();
    for (const auto& each : failed) {
      if (const auto job = each.lock()) {
        job->report_uncollected();
      }
    }
  }

 private:
  /// Handlers run in reverse, so ours is registered again once CUDA has registered its own.
  void watch_exit() {
    bool& is_watched = detail::has_used_a_gpu() ? watches_with_gpu_ : watches_;
    if (!is_watched && on_exit(finish_jobs_at_exit, nullptr) != 0) {
      throw OutOfMemoryError("the host has too little memory to start a job");
    }
    is_watched = true;
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (waiting_ != 0) {
      const auto entry = std::prev(entries_.end(), static_cast<std::ptrdiff_t>(waiting_--));
      std::shared_ptr<JobState> job = *entry;
      lock.unlock();
      run_job(*job);
      if (job->error) {
        detail::attempt([&] { remember_failure(job); });
      }
      lock.lock();
      entry->reset();
      lock.unlock();
      job.reset();  // This may report an error, which runs the user's code.
      lock.lock();
      entries_.erase(entry);
      changed_.notify_all();
    }
    --threads_;
  }

  static void run_job(JobState& job) {
    running_here = &job;
    const Report report = [&job](std::size_t done, std::size_t total) {
      job.total = total;
      job.done = done;
      return !job.is_cancelled;
    };
    try {
      // Even a cancelled job waits, so that those who wait for it have waited for this too.
      for (detail::Fence& fence : job.request.preparation.earlier_work) {
        if (!fence.wait()) {
          throw StateError(job.request.what + " can't follow a stream that is being captured");
        }
      }
      if (job.is_cancelled) {
        throw CancelledError(job.request.what + " was cancelled");
      }
      job.work(report);
    } catch (...) {
      job.error = std::current_exception();
    }
    job.work = nullptr;
    job.request.preparation = {};
    running_here = nullptr;
    const std::lock_guard lock(job.mutex);
    job.has_ended = true;
    job.ended.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  /// In the order of their start. The last `waiting_` have no thread yet. An entry is null while
  /// its thread lets go of the job.
  std::list<std::shared_ptr<JobState>> entries_;
  std::size_t waiting_ = 0;
  std::size_t threads_ = 0;
  std::list<std::weak_ptr<JobState>> failed_;
  const JobState* exiting_ = nullptr;
  bool watches_ = false;
  bool watches_with_gpu_ = false;
};

/// Whether it has ended. In a forked child it never will, and its mutex may be held for good.
bool check_ended(const JobState& job) {
  if (!job.has_ended && job.process != getpid()) {
    throw StateError(job.request.what + " runs in the process that this one was forked from");
  }
  return job.has_ended;
}

Job job_that_failed(JobRequest request) {
  const auto job = std::make_shared<JobState>(std::move(request));
  detail::of_this_process<Jobs>().remember_failure(job);
  job->error = std::current_exception();
  job->has_ended = true;
  return Job(job);
}

}  // namespace

void JobState::report_uncollected() noexcept {
  if (!has_ended || !error || process != getpid() || is_collected.exchange(true)) {
    return;
  }
  const auto report = [&](const char* cause) {
    const std::string message =
        fmt::format("{} failed, and nobody asked for its result: {}", request.what, cause);
    if (!on_uncollected || !detail::attempt([&] { on_uncollected(message); })) {
      fmt::print(stderr, "tonnage: {}\n", message);
    }
  };
  try {
    std::rethrow_exception(error);
  } catch (const CancelledError&) {
    return;
  } catch (const std::exception& cause) {
    detail::attempt([&] { report(cause.what()); });
  } catch (...) {
    detail::attempt([&] { report("a callback threw"); });
  }
  if (!request.saves_to.empty() && !is_cancelled) {
    process_that_lost_a_save = process;
  }
}

Job start_job(JobRequest request, std::function<void(const Report&)> work) {
  const auto job = std::make_shared<JobState>(std::move(request));
  job->work = std::move(work);
  detail::of_this_process<Jobs>().start(job);
  return Job(job);
}

bool has_earlier_save(const std::string& checkpoint) {
  return detail::of_this_process<Jobs>().has_earlier_save(checkpoint);
}

void wait_for_earlier_saves(const std::string& checkpoint, const std::function<void()>& waiting) {
  while (has_earlier_save(checkpoint)) {
    waiting();
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace tonnage::transfer

namespace tonnage {

Job detail::failed_job(std::string what) { return transfer::job_that_failed({std::move(what)}); }

Job detail::failed_save(const std::string& path) {
  return transfer::job_that_failed({.what = path + ": the save", .saves_to = path});
}

void detail::finish_jobs() noexcept {
  attempt([] { of_this_process<transfer::Jobs>().finish(); });
}

bool detail::has_lost_a_save() noexcept { return transfer::process_that_lost_a_save == getpid(); }

bool Job::done() const { return state_->has_ended; }

JobProgress Job::progress() const { return {state_->done, state_->total}; }

void Job::cancel() const { state_->is_cancelled = true; }

bool Job::wait_for(std::chrono::duration<double> timeout) const {
  if (transfer::check_ended(*state_)) {
    return true;
  }
  std::unique_lock lock(state_->mutex);
  return state_->ended.wait_for(lock, std::min(transfer::longest_wait, timeout),
                                [&] { return done(); });
}

void Job::result() const {
  wait_for(transfer::longest_wait);
  state_->is_collected = true;
  if (state_->error) {
    std::rethrow_exception(state_->error);
  }
}

void Job::report_to(WarningHandler handler) const {
  const std::lock_guard lock(state_->mutex);
  state_->on_uncollected = std::move(handler);
}

}  // namespace tonnage
