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
  static std::byte byte_at(std::uint64_t offset) { return static_cast<std::byte>(offset % 251); }

  /// Whether the fetcher gives the right bytes.
  bool reads_right(Fetcher& fetcher, ByteRange range) const {
    std::vector<std::byte> got(range.size());
    fetcher.read(fetch, got, range.begin);
    return std::ranges::all_of(got, [&](std::byte each) { return each == byte_at(range.begin++); });
  }

  mutable std::atomic<std::size_t> requests = 0;
  mutable std::atomic<std::size_t> bytes = 0;
  Fetcher::Fetch fetch = [this](std::span<std::byte> dst, std::uint64_t offset) {
    ++requests;
    bytes += dst.size();
    std::ranges::generate(dst, [&] { return byte_at(offset++); });
  };
};

TEST(Fetcher, JoinsNeighboursAndSkipsWideGaps) {
  const CountedFile file;
  Fetcher fetcher({});
  std::vector<ByteRange> ranges;
  for (const std::uint64_t start : {0UL, mib, 2 * mib}) {
    for (std::uint64_t at = start; at < start + 64 * kib; at += kib) {
      fetcher.expect(file.fetch, ranges.emplace_back(ByteRange{at, at + kib}));
    }
  }
  for (const ByteRange range : ranges) {
    EXPECT_TRUE(file.reads_right(fetcher, range));
  }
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

TEST(Fetcher, EndsTheOtherRequestsWhenOneFails) {
  const Fetcher::Fetch fetch = [](std::span<std::byte> /*dst*/, std::uint64_t offset) {
    if (offset == 16 * mib) {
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
