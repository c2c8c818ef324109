// Sixteen threads do all kinds of work at once, and check every result. TONNAGE_LOAD_SECONDS
// lengthens the run.
#include <atomic>
#include <cstdlib>
#include <random>

#include "contract/gpu.hpp"
#include "support/files.hpp"
#include "support/pitched.hpp"

namespace tonnage::test {
namespace {

class Caller {
 public:
  /// A job has fewer than 2^`max_bits` elements.
  Caller(std::uint64_t seed, const std::vector<Cases>& kinds, unsigned max_bits)
      : random_(seed), kinds_(kinds), max_bits_(max_bits) {}

  testing::AssertionResult step() {
    const Cases& kind = kinds_[pick(kinds_.size())];
    const Cases cases = kind.resized(1 + pick(std::size_t{1} << pick(max_bits_ + 1)));
    switch (pick(8)) {
      case 0:
        return rows(kind, cases.size());
      case 1:
        return batch(cases);
      case 2:
        return grow(cases);
      case 3:
        return through_a_file(cases);
      case 4:
        return fill_and_trim(cases);
      default:
        return converts(cases, {device(), pick(4)}, {device(), pick(4)}, stream());
    }
  }

 private:
  std::size_t pick(std::size_t count) { return random_() % count; }
  Device device() { return std::array{Device::cpu(), Device::pinned(), Device::cuda(0)}[pick(3)]; }
  Stream stream() {
    return std::array{Stream(), own_, Stream::per_thread(), Stream::legacy()}[pick(4)];
  }

  testing::AssertionResult rows(const Cases& kind, std::size_t size) {
    const std::size_t width = 1 + pick(300);
    return converts_rows(kind.resized((size / width + 1) * width), {device(), width, pick(9)},
                         {device(), width, pick(9)}, stream());
  }

  testing::AssertionResult batch(const Cases& cases) {
    const Storage src = storage_of(cases.input, cases.from, device());
    const Storage dst(cases.size(), cases.to, device());
    std::vector<Copy> copies;
    for (std::size_t first = 0, size = 0; first < cases.size(); first += size) {
      size = std::min(cases.size() - first, 1 + pick(1 + cases.size() / 20));
      copies.push_back({dst.view(first, size), src.view(first, size)});
    }
    std::shuffle(copies.begin(), copies.end(), random_);
    copy_many(copies, stream());
    return cases.match(bytes_of(dst));
  }

  /// Its source is dropped while the work may still be queued.
  testing::AssertionResult grow(const Cases& cases) {
    const Stream queue = stream();
    const Storage result =
        storage_of(cases.input, cases.from, device()).to(device(), cases.to, queue);
    result.resize(3 * cases.size(), queue);
    return cases.match(bytes_of(result.view(0, cases.size())));
  }

  testing::AssertionResult through_a_file(const Cases& cases) {
    const Array bytes(storage_of(cases.input, DType::uint8, device()), {cases.input.size()});
    const auto path = save(folder_.path(), {{"bytes", bytes}}, {.stream = stream()}).back();
    const Array loaded = load(path, {.device = device(), .stream = stream()}).at("bytes");
    return cases.match(bytes_of(loaded.storage().view(cases.from).to(cases.to)));
  }

  testing::AssertionResult fill_and_trim(const Cases& cases) {
    const Stream queue = stream();
    const Storage storage(cases.size(), cases.to, device(), queue);
    const auto value = static_cast<int>(pick(100));
    storage.fill(value, queue);
    if (pick(16) == 0) {
      default_pool(storage.device())->trim();
    }
    return holds_only(storage, value);
  }

  std::mt19937_64 random_;
  const std::vector<Cases>& kinds_;
  unsigned max_bits_;
  Stream own_{Device::cuda(0)};
  TemporaryFolder folder_;
};

using MixedLoad = GpuTest;

TEST_F(MixedLoad, SixteenThreadsGetEveryResultRight) {
  const char* const asked = std::getenv("TONNAGE_LOAD_SECONDS");  // NOLINT(*-mt-unsafe)
  const auto end = std::chrono::steady_clock::now() +
                   std::chrono::seconds(asked != nullptr ? std::stoi(asked) : 0);
  std::vector<Cases> kinds;
  for (std::size_t row = 0; row < all_dtypes.size(); ++row) {
    kinds.push_back(all_cases(all_dtypes.at(row), all_dtypes.at(row * 5 % all_dtypes.size())));
  }
  std::atomic<std::size_t> jobs = 0;
  std::vector<std::jthread> threads;
  for (std::uint64_t seed = 0; seed < 16; ++seed) {
    threads.emplace_back([&, seed] {
      Caller caller(seed, kinds, asked != nullptr ? 23 : 17);
      for (int done = 0; done < 25 || std::chrono::steady_clock::now() < end; ++done, ++jobs) {
        ASSERT_TRUE(caller.step()) << "thread " << seed << ", job " << done;
      }
    });
  }
  threads.clear();
  RecordProperty("jobs", std::to_string(jobs));
}

}  // namespace
}  // namespace tonnage::test
