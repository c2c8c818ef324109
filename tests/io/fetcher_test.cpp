#include "io/remote/fetcher.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <random>
#include <tonnage/error.hpp>

#include "os/workers.hpp"

namespace tonnage::io {
namespace {

using detail::kib;
using detail::mib;

/// A file whose bytes follow from their offsets, and that counts what it is asked.
struct CountedFile {
  static constexpr std::size_t step_bytes = 100'000;

  CountedFile() {
    for (std::size_t at = 0; at < 2 * mib + 251; ++at) {
      pattern += static_cast<char>(at % 251);
    }
  }

  /// Whether the fetcher gives the right bytes.
  bool reads_right(Fetcher& fetcher, ByteRange range) const {
    std::string got(range.size(), 0);
    fetcher.read(fetch, std::as_writable_bytes(std::span(got)), range.begin);
    return pattern.compare(range.begin % 251, got.size(), got) == 0;
  }

  std::string pattern;
  mutable std::atomic<std::size_t> requests = 0;
  mutable std::atomic<std::size_t> bytes = 0;
  Fetcher::Fetch fetch = [this](ByteRange range, const Receiver& receiver) {
    ++requests;
    for (std::size_t count = 0; range.size() != 0; range.begin += count) {
      count = std::min(range.size(), step_bytes);
      receiver(std::string_view(pattern).substr(range.begin % 251, count));
      bytes += count;
    }
  };
};

TEST(Fetcher, JoinsNeighboursAndSkipsWideGaps) {
  const CountedFile file;
  auto fetcher = std::make_unique<Fetcher>(Remote{});
  std::vector<ByteRange> ranges;
  for (const std::uint64_t start : {0UL, mib, 2 * mib}) {
    for (std::uint64_t at = start; at < start + 64 * kib; at += kib) {
      fetcher->expect(file.fetch, ranges.emplace_back(ByteRange{at, at + kib}));
    }
  }
  for (const ByteRange range : ranges) {
    EXPECT_TRUE(file.reads_right(*fetcher, range));
  }
  fetcher.reset();  // Its threads count their bytes after the reader has got them.
  EXPECT_EQ(file.requests, 3);
  EXPECT_EQ(file.bytes, ranges.size() * kib);
}

TEST(Fetcher, GivesTheRightBytesWhateverWasListed) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    const auto any_range = [&] {
      const std::uint64_t begin = random() % (12 * mib);
      return ByteRange{begin, begin + random() % (std::size_t{2} << random() % 21)};
    };
    const std::array<CountedFile, 2> files;
    Fetcher fetcher({.connections = 1 + seed, .max_overread = 1 + seed / 4.0});
    std::vector<ByteRange> reads;
    for (std::size_t at = 0; at < 24; ++at) {
      const ByteRange listed = any_range();
      fetcher.expect(files[at % 2].fetch, listed);
      reads.push_back(random() % 4 == 0 ? any_range() : listed);
    }
    os::parallel_for(reads.size(), 4, [&](std::size_t at) {
      EXPECT_TRUE(files[at % 2].reads_right(fetcher, reads[at])) << "seed " << seed;
    });
  }
}

TEST(Fetcher, AsksForMoreThanItsBuffersHold) {
  CountedFile file;
  std::atomic<std::size_t> asked_bytes = 0;
  file.fetch = [&, answer = file.fetch](ByteRange range, const Receiver& receiver) {
    for (asked_bytes += range.size(); asked_bytes < 256 * mib;) {
      os::pause_for(std::chrono::milliseconds(10));
    }
    answer(range, receiver);
  };
  Fetcher fetcher({});
  fetcher.expect(file.fetch, {0, 512 * mib});
  for (std::uint64_t at = 0; at < 512 * mib; at += mib) {
    ASSERT_TRUE(file.reads_right(fetcher, {at, at + mib}));
    ASSERT_LE(file.bytes, at + 148 * mib);
  }
  EXPECT_EQ(asked_bytes, 512 * mib);
}

TEST(Fetcher, GoesOnWhenHalfReadPiecesHoldAllTheBuffers) {
  const CountedFile file;
  Fetcher fetcher({});
  fetcher.expect(file.fetch, {0, 256 * mib});
  for (const std::uint64_t half : {0UL, mib}) {
    for (std::uint64_t at = half; at < 256 * mib; at += 2 * mib) {
      ASSERT_TRUE(file.reads_right(fetcher, {at, at + mib}));
    }
  }
}

TEST(Fetcher, EndsTheOtherRequestsWhenOneFails) {
  const Fetcher::Fetch fetch = [](ByteRange range, const Receiver& /*receiver*/) {
    if (range.begin == 16 * mib) {
      throw FormatError("it has changed");
    }
    os::pause_for(std::chrono::hours(1));
  };
  Fetcher fetcher({});
  for (const std::uint64_t start : {0UL, 8 * mib, 16 * mib}) {
    fetcher.expect(fetch, {start, start + kib});
  }
  std::array<std::byte, 8> dst{};
  EXPECT_THROW(fetcher.read(fetch, dst, 16 * mib), FormatError);
}

}  // namespace
}  // namespace tonnage::io
