#include <hwy/targets.h>

#include <cfenv>
#include <tonnage/interop/process.hpp>

#include "core/loss.hpp"
#include "cpu/permute.hpp"
#include "support/layouts.hpp"
#include "support/losses.hpp"
#include "support/storages.hpp"

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace tonnage::test {
namespace {

using cpu::Stores;

Span span_of(const Storage& storage) { return {storage.data(), storage.size(), storage.dtype()}; }

class OnEachTarget : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_EQ(detail::simd_target(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  static void check(const Cases& cases, std::size_t dst_offset, std::size_t src_offset,
                    Stores stores) {
    const Fenced input(cases.size(), cases.from, Device::cpu(), src_offset);
    const Fenced output(cases.size(), cases.to, Device::cpu(), dst_offset);
    copy(input.inside(), Span(cases.input.data(), cases.size(), cases.from));
    cpu::run(detail::flat_move(span_of(output.inside()), span_of(input.inside())), stores);
    EXPECT_TRUE(cases.match(bytes_of(output.inside()))) << dst_offset << " " << src_offset;
    EXPECT_TRUE(output.intact());
  }
};

TEST_P(OnEachTarget, EveryPairConvertsByTheRules) {
  for_every_pair([](const Cases& cases) {
    for (const Stores stores : {Stores::cached, Stores::streaming}) {
      check(cases, 0, 0, stores);
      check(cases, 3, 1, stores);
      for (const std::size_t size : {1, 63, 64, 65, 2049}) {
        check(cases.resized(size), size % 7, size % 3, stores);
      }
    }
  });
}

TEST_P(OnEachTarget, AWatchedConversionNotesWhatItLoses) {
  for_every_float_pair([](DType to, DType from, const std::vector<LossCase>& cases) {
    const Storage input(1100, from);
    const Storage output(input.size(), to);
    std::size_t at = 0;
    for (const auto& [value, overflows, vanishes] : cases) {
      input.fill(0);
      input.set(at = (at + 219) % input.size(), value);
      for (const Stores stores : {Stores::cached, Stores::streaming}) {
        detail::ConversionLosses losses;
        detail::Move move = detail::flat_move(span_of(output), span_of(input));
        move.losses = &losses;
        cpu::run(move, stores);
        EXPECT_EQ(losses.overflowed != 0, overflows) << cast<double>(value);
        EXPECT_EQ(losses.became_all_zeros(), vanishes) << cast<double>(value);
        EXPECT_EQ(bytes_of(output), bytes_of(input.to(to)));
      }
    }
  });
}

TEST_P(OnEachTarget, TheThreadsFloatModeChangesNoResult) {
  for (const auto& [to, from] :
       {std::pair{DType::float32, DType::float64}, std::pair{DType::float64, DType::bfloat16},
        std::pair{DType::float16, DType::float32}, std::pair{DType::float32, DType::int64}}) {
    const Cases cases = all_cases(to, from);
    Bytes actual(cases.expected.size());
    std::fenv_t saved;
    ASSERT_EQ(std::fegetenv(&saved), 0);
    ASSERT_EQ(std::fesetround(FE_UPWARD), 0);
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    const unsigned mode = _mm_getcsr();
#endif
    cpu::run(detail::flat_move(Span(actual.data(), cases.size(), to),
                               Span(cases.input.data(), cases.size(), from)));
#ifdef __x86_64__
    EXPECT_EQ(_mm_getcsr(), mode);
#endif
    ASSERT_EQ(std::fesetenv(&saved), 0);
    EXPECT_TRUE(cases.match(actual));
  }
}

TEST_P(OnEachTarget, AnyLayoutGoesToAnyOther) {
  Random random(7);
  for (int round = 0; round < 300; ++round) {
    ASSERT_TRUE(copies_a_random_layout(random, Device::cpu(), Device::cpu(), 20'000)) << round;
  }
}

TEST_P(OnEachTarget, FillWritesEveryDtypeExactlyAtAnyOffset) {
  const Bytes bits = random_bytes(16);
  for (const DType dtype : all_dtypes) {
    for (const std::size_t size : {0, 1, 7, 64, 1003}) {
      for (const Stores stores : {Stores::cached, Stores::streaming}) {
        const Fenced block(size, dtype, Device::cpu(), size % 5);
        cpu::fill(span_of(block.inside()), Scalar(dtype, bits.data()), stores);
        ASSERT_TRUE(holds_only(block.inside(), Scalar(dtype, bits.data()))) << dtype << " " << size;
        ASSERT_TRUE(block.intact()) << dtype << " " << size;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Simd, OnEachTarget, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST(EveryPairOnThreads, ConvertsAcrossChunks) {
  for_every_pair([](const Cases& cases) {
    const std::size_t size =
        (3 << 20) / std::max(element_size(cases.to), element_size(cases.from)) + 77;
    EXPECT_TRUE(converts(cases.resized(size), {Device::cpu(), 3}, {Device::cpu(), 1}));
  });
}

TEST(HugeOnTheHost, FillsAndConvertsMoreThanTwoToThe32Elements) {
  constexpr std::size_t size = (std::size_t{1} << 32) + 1;
  const Storage bytes(size, DType::uint8);
  bytes.fill(3);
  EXPECT_EQ(cast<int>(bytes.get(size - 1)), 3);
  bytes.set(0, 0);  // Where an index of 32 bits would look for the last.
  const Storage flags = bytes.to(DType::bool_);
  EXPECT_FALSE(cast<bool>(flags.get(0)));
  EXPECT_TRUE(holds_only(flags.view(1, size - 1), true));
}

}  // namespace
}  // namespace tonnage::test
