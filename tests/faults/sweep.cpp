#include "faults/sweep.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <tuple>

#include "simulated/device.hpp"
#include "support/child.hpp"
#include "support/files.hpp"
#include "transfer/staging.hpp"

namespace tonnage::test {
namespace {

/// Of the trial that is running.
struct {
  std::atomic<bool> is_on = false;
  Source source{};
  bool lasting = false;
  std::atomic<std::ptrdiff_t> successes_left = 0;
} failures;

bool count_call(Source source) {
  if (!failures.is_on || source != failures.source) {
    return false;
  }
  const std::ptrdiff_t left = failures.successes_left--;
  return left == 0 || (left < 0 && failures.lasting);
}

bool backend_call_fails(simulated::Call call) {
  return count_call(Source::lost_gpu) ||
         (call == simulated::Call::ordinary && count_call(Source::gpu));
}

bool names_the_cause(const std::exception& error) {
  const std::string_view text = error.what();
  const bool lacks_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                            dynamic_cast<const OutOfMemoryError*>(&error) != nullptr;
  switch (failures.source) {
    case Source::heap:
      return lacks_memory || text.find(" memory") != std::string_view::npos;
    case Source::system:
      return lacks_memory || text.ends_with("Input/output error") ||
             text.find("can't get a thread") != std::string_view::npos ||
             text.find("can't allocate") != std::string_view::npos;
    default:
      return text.find("simulated: ") != std::string_view::npos;
  }
}

auto holdings() {
  const simulated::Held held = simulated::held();
  return std::tuple(held.device_bytes, held.pinned_bytes, held.streams, held.events,
                    held.reservations, default_pool(Device::cpu())->usage().live_bytes,
                    open_descriptors());
}

/// Takes all that the library keeps by design: the staging, and the pools' first addresses.
void take_what_is_kept() {
  for (const int device : {0, 1}) {
    std::vector<transfer::Slot> slots;
    while (auto slot = transfer::Slot::try_acquire(device)) {
      slot->choose_stream(transfer::Carrier::kernel);
      slots.push_back(std::move(*slot));
    }
    for (const std::size_t bytes : {std::size_t{1}, 2 * mib}) {
      Storage(bytes, DType::uint8, Device::cuda(device)).fill(0);
    }
  }
}

/// `run` says whether its call failed.
void for_each_trial(const std::function<bool(const Trial&)>& run) {
  using enum Source;
  simulated::fail_calls(backend_call_fails);
  std::size_t failed = 0;
  for (const auto& [name, source, lasting] : {std::tuple{"an allocation", heap, false},
                                              {"all allocations", heap, true},
                                              {"a system call", system, false},
                                              {"all system calls", system, true},
                                              {"a backend call", gpu, false},
                                              {"all backend calls", gpu, true},
                                              {"the GPU", lost_gpu, true}}) {
    for (std::size_t successes = 0; !testing::Test::HasFailure();
         successes = next_trial(successes), ++failed) {
      SCOPED_TRACE(fmt::format("{} failed after {} calls", name, successes));
      if (!run(Trial(source, successes, lasting))) {
        break;
      }
    }
  }
  EXPECT_GT(failed, 0);
  testing::Test::RecordProperty("trials", static_cast<int>(failed));
}

}  // namespace

bool must_fail(Source source) noexcept {
  if (source == Source::system && count_call(Source::kill)) {
    static_cast<void>(std::raise(SIGKILL));
  }
  return failures.is_on && !simulated::is_running() && count_call(source);
}

Trial::Trial(Source source, std::size_t successes, bool lasting) {
  failures.source = source;
  failures.lasting = lasting;
  failures.successes_left = static_cast<std::ptrdiff_t>(successes);
}

Source Trial::source() const { return failures.source; }

bool Trial::has_failed() const { return failures.successes_left < 0; }

bool Trial::run(void (*call)(const void*), const void* step) const {
  try {
    failures.is_on = true;
    call(step);
    failures.is_on = false;
    return true;
  } catch (const std::exception& error) {
    failures.is_on = false;
    EXPECT_TRUE(has_failed() && names_the_cause(error)) << error.what();
    return false;
  }
}

std::size_t next_trial(std::size_t successes) {
  const char* const asked = std::getenv("TONNAGE_TEST_ALL");  // NOLINT(*-mt-unsafe)
  return successes + 1 + (asked != nullptr && *asked != '\0' ? 0 : successes / 12);
}

void sweep(const Operation& operation) {
  take_what_is_kept();
  const auto before = holdings();
  for_each_trial([&](const Trial& trial) {
    EXPECT_NO_THROW(operation(trial));
    if (trial.source() != Source::lost_gpu) {  // That takes nothing back.
      EXPECT_EQ(holdings(), before);
    }
    return trial.has_failed();
  });
}

void sweep_first_call(const Operation& operation) {
  auto* const failed = static_cast<bool*>(
      mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  ASSERT_NE(failed, MAP_FAILED);  // NOLINT(*-int-to-ptr)
  for_each_trial([&](const Trial& trial) {
    EXPECT_TRUE(passes_in_a_fork([&] {
      operation(trial);
      *failed = trial.has_failed();
    }));
    return *failed;
  });
  EXPECT_EQ(munmap(failed, 1), 0);
}

}  // namespace tonnage::test
