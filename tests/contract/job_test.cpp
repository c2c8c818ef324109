#include <atomic>
#include <cstdlib>
#include <future>

#include "contract/gpu.hpp"
#include "support/files.hpp"
#include "support/layouts.hpp"

namespace tonnage::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

/// A `progress` that holds a job's thread until it is opened.
class Pause {
 public:
  Progress callback() const {
    return [opened = opened_, caller = std::this_thread::get_id()](std::size_t, std::size_t) {
      return std::this_thread::get_id() == caller ||
             opened.wait_for(60s) == std::future_status::ready;
    };
  }
  void open() { promise_.set_value(); }

 private:
  std::promise<void> promise_;
  std::shared_future<void> opened_ = promise_.get_future();
};

class Jobs : public GpuTest {
 protected:
  static Array filled(float value, Device device, std::size_t size = 1000) {
    const Array array({size}, DType::float32, device);
    array.storage().fill(value);
    return array;
  }
  bool file_holds(float value, const std::string& name = "x") const {
    return holds_only(load(path).at(name), value);
  }

  TemporaryFolder folder;
  std::filesystem::path path = folder.path() / "a.safetensors";
};

TEST_F(Jobs, SaveViewsThatAreGivenInBraces) {
  const View turned = View(filled(3, gpu)).flip(0);
  save(path, {{"x", turned}});
  EXPECT_TRUE(file_holds(3));
  save_async(path, {{"y", turned}}).result();
  EXPECT_TRUE(file_holds(3, "y"));
}

TEST_F(Jobs, CountTheBytesOfAnOverlappingCopyAndOfOneOnTheGpu) {
  for (const Device device : {cpu, gpu}) {
    const Storage all = filled(1, device, 5 * mib);
    all.set(0, 2);
    const Job job = copy_async({{all.view(1, all.size() - 1), all.view(0, all.size() - 1)},
                                {filled(0, gpu), filled(0, gpu)}});
    job.result();
    EXPECT_EQ(all.get(1).as<float>(), 2);
    EXPECT_EQ(job.progress().done, all.nbytes() - 4 + 4000);
  }
}

TEST_F(Jobs, CopyAnyLayoutsBetweenAnyDevices) {
  Random random(5);
  std::vector<Modelled> dsts;
  std::vector<Job> jobs;
  for (int round = 0; round < 45; ++round) {
    const std::array devices{cpu, pinned, gpu};
    const Shape shape = random_shape(random, 30'000);
    const auto [to, from] = random_dtypes(random);
    const Modelled src(random, shape, from, devices.at(round % 3), Modelled::Use::src);
    dsts.emplace_back(random, shape, to, devices.at(round / 3 % 3), Modelled::Use::dst).expect(src);
    jobs.push_back(copy_async({{dsts.back().view(), src.view()}}));  // It keeps its source alive.
  }
  for (std::size_t at = 0; at < jobs.size(); ++at) {
    jobs[at].result();
    EXPECT_TRUE(jobs[at].done());
    EXPECT_EQ(jobs[at].progress().done, jobs[at].progress().total);
    ASSERT_TRUE(dsts[at].is_as_expected());
  }
}

TEST_F(Jobs, FollowEarlierWorkAndDoNotWaitForItInTheCall) {
  const Stream stream(gpu);
  const Array src = filled(1, gpu);
  const Array dst = filled(0, cpu);
  copy_async({{dst, src}}).result();
  Gate gate(stream);
  src.storage().fill(2, stream);
  const Job job = copy_async({{dst, src}});
  EXPECT_FALSE(job.wait_for(10ms));
  gate.open();
  job.result();
  EXPECT_TRUE(holds_only(dst, 2));
}

TEST_F(Jobs, RefuseBadArgumentsAtOnce) {
  const Array array = filled(1, gpu);
  EXPECT_THAT([&] { copy_async({{array, filled(1, cpu, 3)}}); }, fails_with<ValueError>("3"));
  EXPECT_THAT(
      [&] {
        save_async(path, {{"x", array}}, {.dtype = DType::int8});
      },
      testing::Throws<Error>());
  EXPECT_THAT(folder.entries(), testing::IsEmpty());
}

TEST_F(Jobs, ASaveHoldsTheValuesOfItsCallWhateverTheBudget) {
  const Stream stream(gpu);
  for (const std::size_t budget : {std::size_t{0}, 5 * mib, 100 * mib}) {
    const std::map<std::string, Array> arrays{{"x", filled(0, gpu, mib)},
                                              {"y", filled(1, cpu, mib)}};
    slow_work(stream);
    arrays.at("x").storage().fill(1, stream);
    Pause pause;
    const SaveJob job = save_async(
        path, arrays, {.stream = stream, .progress = pause.callback(), .budget = budget});
    arrays.at("x").storage().fill(2, stream);
    arrays.at("y").storage().fill(2);
    stream.synchronize();
    pause.open();
    EXPECT_THAT(job.result(), ElementsAre(path));
    EXPECT_TRUE(file_holds(1, "x") && file_holds(1, "y")) << budget;
  }
}

TEST_F(Jobs, TheLatestSaveToAPathWins) {
  Pause pause;
  const SaveJob first = save_async(path, {{"x", filled(1, gpu)}}, {.progress = pause.callback()});
  const SaveJob second = save_async(path, {{"x", filled(2, gpu)}});
  EXPECT_FALSE(second.wait_for(20ms));
  pause.open();
  second.result();
  first.result();
  EXPECT_TRUE(file_holds(2));
}

TEST_F(Jobs, AShortOneEndsWhileALongOneRuns) {
  save(path, {{"x", filled(3, cpu, 8 * mib)}});
  Pause pause;
  std::promise<void> midway;
  const auto hold = [&, wait = pause.callback(), first = true](std::size_t done,
                                                               std::size_t total) mutable {
    if (done == 0 || !std::exchange(first, false)) {
      return true;
    }
    midway.set_value();
    return wait(done, total);
  };
  const LoadJob slow = load_async(path, {.device = gpu, .progress = hold});
  midway.get_future().wait();
  EXPECT_TRUE(holds_only(load_async(path, {.device = gpu}).result().at("x"), 3));
  EXPECT_FALSE(slow.done());
  pause.open();
  EXPECT_TRUE(holds_only(slow.result().at("x"), 3));
}

TEST_F(Jobs, ACancelledOneReplacesNothingAndFreesAll) {
  save(path, {{"x", filled(1, cpu, mib)}});
  const Array array = filled(2, gpu, mib);
  const std::size_t descriptors = open_descriptors();  // With those of CUDA's context.
  const std::size_t used = default_pool(gpu)->usage().live_bytes;
  Pause pause;
  const SaveJob saving = save_async(path, {{"x", array}}, {.progress = pause.callback()});
  const LoadJob loading = load_async(path, {.device = gpu, .progress = pause.callback()});
  saving.cancel();
  loading.cancel();
  pause.open();
  EXPECT_THAT([&] { saving.result(); }, fails_with<CancelledError>("a.safetensors"));
  EXPECT_THAT([&] { loading.result(); }, fails_with<CancelledError>("a.safetensors"));
  EXPECT_EQ(default_pool(gpu)->usage().live_bytes, used);
  EXPECT_LE(open_descriptors(), descriptors);
  EXPECT_THAT(folder.entries(), ElementsAre("a.safetensors"));
  EXPECT_TRUE(file_holds(1));
}

TEST_F(Jobs, ADroppedOneGoesOnAndReportsItsError) {
  save_async(path, {{"x", filled(4, gpu)}});
  const auto message = std::make_shared<std::promise<std::string>>();
  std::future<std::string> heard = message->get_future();
  const auto large = folder.path() / "large.safetensors";
  save(large, {{"x", filled(1e9, cpu)}});
  load_async(large,
             {.device = gpu,
              .dtype = DType::float16,
              .on_warning = [message](const std::string& text) { message->set_value(text); }});
  ASSERT_EQ(heard.wait_for(60s), std::future_status::ready);
  EXPECT_THAT(heard.get(), HasSubstr("nobody asked for its result"));
  EXPECT_TRUE(eventually([&] { return std::filesystem::exists(path); }));
  EXPECT_TRUE(file_holds(4));
}

TEST_F(Jobs, ThatCannotOpenTheirFileFail) {
  const LoadJob job = load_async(path);
  EXPECT_THAT([&] { job.result(); }, fails_with<SystemError>("a.safetensors"));
}

TEST_F(Jobs, ExitWaitsForSavesAndCancelsTheRest) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // The child runs this test from its start, and so would have a folder of its own.
  // NOLINTNEXTLINE(*-mt-unsafe)
  setenv("TONNAGE_TEST_SAVE", path.c_str(),
         testing::internal::InDeathTestChild() ? 0 : 1);  // NOLINT(*-mt-unsafe)
  const auto leave = [&] {
    const std::filesystem::path parents = std::getenv("TONNAGE_TEST_SAVE");  // NOLINT(*-mt-unsafe)
    std::filesystem::remove(folder.path());
    const auto slowly = [](std::size_t, std::size_t) {
      std::this_thread::sleep_for(20ms);
      return true;
    };
    save(parents, {{"x", filled(1, cpu, 4 * mib)}});
    load_async(parents, {.device = gpu, .progress = slowly});
    copy_async({{filled(0, gpu, 4 * mib), filled(0, cpu, 4 * mib)}});
    save_async(parents, {{"x", filled(5, gpu, mib)}}, {.progress = slowly});
    const LoadJob failed = load_async(parents / "absent");
    std::exit(0);  // NOLINT(*-mt-unsafe)
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(0), "absent: the load failed, and nobody asked");
  EXPECT_TRUE(file_holds(5));
}

TEST_F(Jobs, ASaveWhoseErrorNobodyGotFailsTheExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave = [&](int status, const WarningHandler& handler) {
    std::filesystem::remove(folder.path());
    save_async(path, {{"x", filled(1, gpu)}}, {.on_warning = handler});
    std::exit(status);  // NOLINT(*-mt-unsafe)
  };
  EXPECT_EXIT(leave(0, {}), testing::ExitedWithCode(1), "the save failed, and nobody asked");
  EXPECT_EXIT(leave(7, {}), testing::ExitedWithCode(7), "the save failed, and nobody asked");
  EXPECT_EXIT(leave(0, [](const std::string&) {}), testing::ExitedWithCode(1), "status is 1");
}

}  // namespace
}  // namespace tonnage::test
