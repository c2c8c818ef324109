#include "contract/model.hpp"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "contract/gpu.hpp"

namespace tonnage::test {
namespace {

constexpr int thread_count = 6;
constexpr int steps_per_thread = 400;

/// The blocks that are allocated now, which must not overlap.
class Ledger final : public AllocatorWrapper {
 public:
  using AllocatorWrapper::AllocatorWrapper;

  void* allocate(std::size_t bytes, const Stream& stream) override {
    return note(AllocatorWrapper::allocate(bytes, stream), bytes);
  }

  void* allocate_growable(std::size_t bytes, std::size_t max_bytes, const Stream& stream) override {
    return note(AllocatorWrapper::allocate_growable(bytes, max_bytes, stream), bytes);
  }

  bool grow(void* data, std::size_t bytes, std::size_t new_bytes, const Stream& stream) override {
    const bool grown = AllocatorWrapper::grow(data, bytes, new_bytes, stream);
    if (grown) {
      erase(data, bytes);
      note(data, new_bytes);
    }
    return grown;
  }

  void deallocate(void* data, std::size_t bytes, const Stream& stream) noexcept override {
    erase(data, bytes);
    AllocatorWrapper::deallocate(data, bytes, stream);
  }

  bool empty() {
    const std::lock_guard lock(mutex_);
    return blocks_.empty();
  }

 private:
  void* note(void* data, std::size_t bytes) {
    if (auto* const first = static_cast<std::byte*>(data)) {
      const std::lock_guard lock(mutex_);
      const auto below = blocks_.lower_bound(first + bytes - 1);
      EXPECT_TRUE(below == blocks_.end() || below->first + below->second <= first) << "an overlap";
      blocks_[first] = bytes;
    }
    return data;
  }

  void erase(void* data, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto block = blocks_.extract(static_cast<std::byte*>(data));
    EXPECT_TRUE(block && block.mapped() == bytes);
  }

  std::mutex mutex_;
  std::map<std::byte*, std::size_t, std::greater<>> blocks_;
};

/// Tries again after an injected failure.
template <class Call>
auto surely(const Call& call) {
  while (true) {
    try {
      return call();
    } catch (const DeviceError& error) {
      if (!std::string_view(error.what()).ends_with(" failed")) {
        throw;
      }
    }
  }
}

struct Item {
  Storage storage;
  std::uint8_t pattern;
  Event written;
};

/// Items on their way from one thread to another.
struct Exchange {
  std::mutex mutex;
  std::optional<Item> item;
};

class Actor {
 public:
  Actor(std::shared_ptr<Allocator> allocator, Exchange& exchange, std::uint64_t seed)
      : allocator_(std::move(allocator)), exchange_(exchange), random_(seed) {}

  int run() {
    void* const foreign = create_foreign_stream();
    streams_ = {Stream::legacy(), surely([] { return Stream::per_thread(); }),
                surely([&] { return Stream::wrap(foreign); }), new_stream()};
    int successes = 0;
    for (int step = 0; step < steps_per_thread; ++step) {
      try {
        act();
        ++successes;
      } catch (const OutOfMemoryError&) {
        items_.clear();
      } catch (const DeviceError& error) {
        EXPECT_THAT(error.what(), testing::MatchesRegex("simulated: [a-z_]+ failed"));
      }
    }
    for (const Item& item : items_) {
      check(item, streams_[2]);
    }
    surely([&] { Stream::forget(foreign); });
    destroy_foreign_stream(foreign);
    return successes;
  }

 private:
  static Stream new_stream() {
    return surely([] { return Stream(Device::cuda(0)); });
  }

  std::size_t random_size() {
    return 1 + random_() % (std::size_t{1} << (random_() % 40 == 0 ? 23 : random_() % 21));
  }

  Item write(const Storage& storage, const Stream& stream) {
    const auto pattern = static_cast<std::uint8_t>(random_());
    foreign_fill(storage.data(), storage.size(), pattern, stream);
    return {storage, pattern, surely([&] { return stream.record(); })};
  }

  static void check(const Item& item, const Stream& stream) {
    surely([&] {
      stream.wait(item.written);
      item.storage.record_stream(stream);
    });
    check_on_gpu(item.storage.data(), item.storage.size(), item.pattern, stream);
  }

  void act() {
    const Stream stream = streams_[random_() % streams_.size()];
    const std::uint64_t choice = random_() % 100;
    if (items_.empty() || (choice < 45 && items_.size() < 12)) {
      items_.push_back(write(Storage(random_size(), DType::uint8, allocator_, stream), stream));
      return;
    }
    std::swap(items_[random_() % items_.size()], items_.back());
    std::optional<Item> item = items_.back();
    items_.pop_back();
    check(*item, stream);
    if (choice < 55) {
      const std::size_t kept = item->storage.size();
      if (choice % 4 == 0) {
        item->storage.reserve(16 * mib, stream);
      }
      item->storage.resize(kept + random_size(), stream);
      check_on_gpu(item->storage.data(), kept, item->pattern, stream);
      items_.push_back(write(item->storage, stream));
    } else if (choice < 70) {
      item->written = surely([&] { return stream.record(); });
      const std::lock_guard lock(exchange_.mutex);
      std::swap(item, exchange_.item);
      if (item) {
        items_.push_back(*item);
      }
    } else if (choice < 73) {
      streams_.back() = new_stream();
    } else if (choice < 77) {
      stream.synchronize();
    } else if (choice == 77) {
      allocator_->trim();
    } else if (choice == 78) {
      slow_work(stream);
    }
  }

  std::shared_ptr<Allocator> allocator_;
  Exchange& exchange_;
  std::mt19937_64 random_;
  std::vector<Stream> streams_;
  std::vector<Item> items_;
};

}  // namespace

void run_model(const std::shared_ptr<Allocator>& allocator, std::uint64_t seed) {
  const auto ledger = std::make_shared<Ledger>(allocator);
  std::atomic<int> successes = 0;
  {
    Exchange exchange;
    std::vector<std::jthread> threads(thread_count);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&, own = seed++] { successes += Actor(ledger, exchange, own).run(); });
    }
  }
  EXPECT_EQ(failed_checks(), 0);
  EXPECT_GT(successes, thread_count * steps_per_thread / 2);
  EXPECT_TRUE(eventually([&] {
    surely([] { default_pool(Device::cuda(0))->trim(); });
    return ledger->empty();
  }));
  surely([&] { allocator->trim(); });
  EXPECT_EQ(allocator->reserved_bytes().value_or(0), 0);
}

}  // namespace tonnage::test
