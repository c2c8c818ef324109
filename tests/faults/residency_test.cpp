#include <tonnage/interop/residency_access.hpp>

#include "faults/sweep.hpp"
#include "support/layers.hpp"
#include "support/weights.hpp"

namespace tonnage::test {
namespace {

TEST_F(Faults, RearrangingLoadingAndDecodingAPackedWeight) {
  const TemporaryFolder folder;
  const QuantisedModel model = write_nf4_model(folder, 2, 64);
  const Checkpoint checkpoint(model.path, {.dequantize = true});
  const Arrangement weight = Arrangement::of("nf4.weight");
  const TypedStorage<int> rows({2, 1});
  sweep([&](const Trial& faulty) {
    const Storage numbers(2 * 64, DType::float32, gpu);
    if (faulty([&] {
          const Checkpoint twice =
              checkpoint.rearrange({{"x", Arrangement::joined({weight, weight}, 0)}});
          dequantize_into(numbers, std::get<Packed>(twice.load_packed({.device = gpu}).at("x")),
                          rows);
        })) {
      EXPECT_EQ(values_of<float>(numbers), model.values.at("nf4.weight"));
    }
  });
}

TEST_F(Faults, LendingWeightsFromEachHome) {
  const TemporaryFolder folder;
  const QuantisedModel model = write_gguf_model(folder, 2, 32);
  const std::vector<Weight> weights{{"w", Checkpoint(model.path, {.dequantize = true})},
                                    {"101", write_layers(folder, 2, 1024)}};
  const std::array streams{Stream(gpu), Stream(gpu)};
  for (const ResidencyOptions& options : {ResidencyOptions{gpu}, {gpu, 1536}, {gpu, 1536, 0}}) {
    sweep([&](const Trial& faulty) {
      std::optional<Residency> residency;
      if (!faulty([&] { residency.emplace(weights, options); })) {
        return;
      }
      for (const std::size_t weight : {0, 1, 0}) {
        const Stream& stream = streams.at(weight);
        std::optional<Array> array;
        if (!faulty([&] { array = residency->acquire(weight, stream); })) {
          EXPECT_THROW(residency->release(weight, stream), StateError);
          continue;
        }
        faulty([&] { detail::ResidencyAccess::watch(*residency, weight, stream); });
        EXPECT_TRUE(weight == 0 ? values_of<float>(array->clone(stream)) == model.values.at("w")
                                : holds_only(array->clone(stream), 2));
        array.reset();
        faulty([&] { residency->release(weight, stream); });
        EXPECT_THROW(residency->release(weight, stream), StateError);
      }
      EXPECT_FALSE(detail::ResidencyAccess::was_written(*residency, 1));
      faulty([&] { residency.reset(); });
    });
  }
}

}  // namespace
}  // namespace tonnage::test
