#include <random>
#include <set>

#include "core/overlap.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

TEST(Span, APitchMustHoldARowAndKeepItAligned) {
  std::array<float, 8> values{};
  const Span row(values.data(), 2);
  EXPECT_THAT([&] { row.pitched(2, 4); }, fails_with<ValueError>("less than a row's 8"));
  EXPECT_THAT([&] { row.pitched(2, 10); }, fails_with<ValueError>("not a multiple of the 4"));
  EXPECT_THAT([&] { row.pitched(SIZE_MAX / 8, 16); }, fails_with<ValueError>("overflow"));
  EXPECT_THAT([&] { row.pitched(2, 12).pitched(2, 100); }, fails_with<ValueError>("gaps"));
  EXPECT_TRUE(row.pitched(4, 8).is_contiguous());
  EXPECT_EQ(row.pitched(0, 12).size(), 0);
}

TEST(Span, TwoOverlapExactlyIfTheyShareAnElement) {
  std::mt19937_64 random(1);
  std::array<std::int16_t, 200> memory{};
  const auto draw = [&] {
    const std::size_t start = random() % 30;
    const std::size_t width = 1 + random() % 4;
    const std::size_t step = width + random() % 5;
    const Span whole = Span(&memory.at(start), width).pitched(1 + random() % 8, 2 * step);
    const std::size_t first = random() % whole.size();
    const Span part = whole.subspan(first, random() % (whole.size() - first + 1));
    std::set<const void*> elements;
    for (std::size_t index = 0; index < part.size(); ++index) {
      const void* const element =
          &memory.at(start + (first + index) / width * step + (first + index) % width);
      EXPECT_EQ(part.run(index).data(), element);
      elements.insert(element);
    }
    return std::pair(part, elements);
  };
  for (int round = 0; round < 30'000; ++round) {
    auto [a, in_a] = draw();
    auto [b, in_b] = draw();
    in_a.merge(in_b);  // What is left was in both.
    ASSERT_EQ(detail::overlap(a, b), !in_b.empty()) << round;
  }
}

}  // namespace
}  // namespace tonnage::test
