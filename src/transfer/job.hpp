// Runs work in the background.
//
// A job gets a thread of its own, which stands in for the caller of a blocking call: it runs the
// same code, and shares the workers and the staging buffers with all other calls, chunk by chunk.
// So a short job never waits for a long one to end.
#pragma once

#include <functional>
#include <string>
#include <tonnage/job.hpp>

#include "core/fence.hpp"
#include "memory/sleep.hpp"
#include "transfer/meter.hpp"

namespace tonnage::transfer {

/// What the call that starts a job has learned of the job's memory.
struct Preparation {
  /// Throws StateError if the address is in a region that sleeps.
  void keep_awake(std::uintptr_t address) {
    if (memory::Awake::is_needed()) {
      if (!awake) {
        awake = std::make_unique<memory::Awake>(memory::Awake::User::job);
      }
      awake->keep(address);
    }
  }

  /// The work that was queued on the GPU before the call, which the job waits for.
  detail::Fences earlier_work{};
  std::unique_ptr<memory::Awake> awake{};
};

struct JobRequest {
  /// Starts its messages, such as "model.safetensors: the load".
  std::string what;
  Preparation preparation{};
  JobProgress progress{};
  /// Set for a save, to the checkpoint that it replaces. An exit waits for such a job.
  std::string saves_to{};
  /// Set for a job that is part of another call. An exit waits for it too, as that call may go on.
  bool is_part = false;
};

/// `work` is destroyed before the job counts as done. It calls its argument often, and throws
/// CancelledError if that returns false. If this throws, no work has begun.
Job start_job(JobRequest request, std::function<void(const Report&)> work);

/// Reports to the job and to the caller's callback, which may be empty. Either can cancel.
inline Report report_to_both(const Report& job, const Report& caller) {
  return [&](std::size_t done, std::size_t total) {
    return job(done, total) && (!caller || (caller(done, total) && job(done, total)));
  };
}

/// Whether a job that began to save that checkpoint before the calling one is still running.
bool has_earlier_save(const std::string& checkpoint);
/// Waits for those jobs, so that the latest save wins. It calls `waiting` often meanwhile.
void wait_for_earlier_saves(const std::string& checkpoint, const std::function<void()>& waiting);

}  // namespace tonnage::transfer
