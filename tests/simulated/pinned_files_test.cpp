// When a load pins a file's cached pages, and that none stays pinned.
#include <atomic>

#include "contract/gpu.hpp"
#include "os/kernel_text.hpp"
#include "simulated/device.hpp"
#include "support/large_file.hpp"

namespace tonnage::test {
namespace {

class PinnedFiles : public GpuTest {
 protected:
  /// The bytes of the file that `work` pinned. It checks that only staging slots stay pinned.
  template <class Work>
  std::size_t pinned_by(const Work& work) const {
    const std::size_t before = simulated::file_bytes_pinned();
    work();
    EXPECT_LE(simulated::held().pinned_bytes, transfer::max_slots * transfer::slot_bytes);
    EXPECT_THAT(os::read_kernel_text("/proc/self/maps"),
                testing::Not(testing::HasSubstr("large.safetensors")));
    return simulated::file_bytes_pinned() - before;
  }
  void load_and_check() const { EXPECT_TRUE(file.equals(load(file.path, {.device = gpu}))); }

  LargeFile file{".", 0, 2};  // Of more than one window.
};

TEST_F(PinnedFiles, ALoadOnFewCoresPins) {
  EXPECT_GE(pinned_by([&] { load_and_check(); }), 70 * mib);
}

TEST_F(PinnedFiles, OnlyTheBytesThatAreAskedForMustBeCached) {
  file.evict();
  const LoadOptions options{.device = gpu, .only = {{"large", "small99"}}};
  load(file.path, options);
  EXPECT_GE(pinned_by([&] { load(file.path, options); }), 32 * mib);
}

TEST_F(PinnedFiles, StagingServesWhereTheDriverRefuses) {
  simulated::allow_pinning_files(false);
  EXPECT_EQ(pinned_by([&] { load_and_check(); }), 0);
  simulated::allow_pinning_files(true);
}

TEST_F(PinnedFiles, NothingIsPinnedBesideABusyGpuOrThreadOrByAJob) {
  EXPECT_EQ(pinned_by([&] {
              const Stream other(gpu);
              const Gate gate(other);
              load_and_check();
            }),
            0);
  EXPECT_EQ(pinned_by([&] {
              const std::jthread busy([](const std::stop_token& stop) {
                while (!stop.stop_requested()) {
                }
              });
              load(file.path, {.device = gpu, .progress = [](std::size_t, std::size_t) {
                                 std::this_thread::sleep_for(
                                     std::chrono::milliseconds(5));  // For it to start.
                                 return true;
                               }});
            }),
            0);
  EXPECT_EQ(pinned_by([&] { load_async(file.path, {.device = gpu}).result(); }), 0);
}

TEST_F(PinnedFiles, NothingStaysPinnedAfterACancelOrAnError) {
  const auto cancel = [](std::size_t done, std::size_t /*total*/) { return done == 0; };
  EXPECT_GT(pinned_by([&] {
              EXPECT_THROW(load(file.path, {.device = gpu, .progress = cancel}), CancelledError);
            }),
            0);

  static std::atomic<int> calls_left = 0;
  const auto fail_later = [](std::size_t done, std::size_t /*total*/) {
    if (done != 0) {
      simulated::fail_calls([](simulated::Call call) {
        return call == simulated::Call::ordinary && calls_left-- == 0;
      });
    }
    return true;
  };
  for (const int calls : {0, 1, 2, 5}) {
    calls_left = calls;
    EXPECT_GT(pinned_by([&] {
                EXPECT_THROW(load(file.path, {.device = gpu, .progress = fail_later}), DeviceError);
                simulated::fail_calls(nullptr);
              }),
              0);
  }
}

}  // namespace
}  // namespace tonnage::test
