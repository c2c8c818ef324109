// Encodes and decodes normal weights as lossless bfloat16, within the GPU's own memory. Each figure
// counts the plain bytes alone.
#include "encodings/lossless.hpp"

#include <random>
#include <tonnage/tonnage.hpp>

#include "bench/verify.hpp"
#include "core/stream_state.hpp"
#include "figure.hpp"

namespace tonnage::cli {
namespace {

namespace lossless = detail::lossless;

Storage normal_weights(std::size_t size) {
  std::mt19937 random(size);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> values(size);
  for (float& value : values) {
    value = normal(random);
  }
  return {Span(values.data(), size), DType::bfloat16};
}

void run_lossless(const Arguments& arguments) {
  const Device gpu = Device::cuda();
  const Storage on_host = normal_weights(2 * floats_in(arguments[0]));
  const std::size_t size = on_host.size();
  const Storage plain = on_host.to(gpu);
  const Storage headers(lossless::blocks_for(size) * sizeof(lossless::Header), DType::uint8, gpu);
  const lossless::Source source{static_cast<const std::uint16_t*>(plain.data()), size,
                                static_cast<lossless::Header*>(headers.data())};
  const Storage count(1, DType::uint64, Device::pinned());
  auto* const words = static_cast<std::uint64_t*>(count.data());
  const Stream stream = Stream::legacy();
  const detail::StreamRef queue = detail::native(stream);
  detail::backend().measure_lossless(source, words, queue);
  stream.synchronize();

  const Storage encoded(lossless::encoded_bytes(size, *words), DType::uint8, gpu);
  const std::span bytes(static_cast<std::uint8_t*>(encoded.data()), encoded.size());
  print_figure("lossless encode", "Tonnage", measure_queued(plain.nbytes(), stream, [&] {
                 detail::backend().measure_lossless(source, words, queue);
                 detail::backend().encode_lossless(source, bytes, queue);
               }));

  const Storage room(size + 1, DType::bfloat16, gpu);
  for (const std::size_t offset : {0U, 1U}) {
    const Storage dst = room.view(offset, size);
    const Speed speed = measure_queued(plain.nbytes(), stream, [&] {
      detail::backend().decode_lossless(
          {bytes.data(), size, size, nullptr, 1, static_cast<std::uint16_t*>(dst.data())}, queue);
    });
    verify(dst, on_host);
    print_figure(offset == 0 ? "lossless decode" : "lossless decode, misaligned", "Tonnage", speed);
  }
}

}  // namespace
}  // namespace tonnage::cli

int main(int argc, char** argv) {
  return tonnage::cli::run_benchmark(argc, argv, "MIB", tonnage::cli::run_lossless);
}
