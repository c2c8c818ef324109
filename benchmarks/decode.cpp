// Decodes a file of quantised weights that lies in the GPU's own memory. No public call takes a
// weight's separate scales from there, so this gives the kernel what a load would.
#include <tonnage/interop/sizes.hpp>
#include <tonnage/tonnage.hpp>

#include "bench/verify.hpp"
#include "checkpoint/decoded.hpp"
#include "checkpoint/open.hpp"
#include "core/stream_state.hpp"
#include "figure.hpp"

namespace tonnage::cli {
namespace {

detail::Decoding decoding_of(const formats::Place& place, const Storage& file, const Array& dst) {
  detail::Quantised weight = *place.quantised;
  for (const auto member : detail::Quantised::planes) {
    (weight.*member).start += detail::address(file.data());
    (weight.*member).file = 0;
  }
  std::vector<detail::Move> moves;
  pair_up(detail::Elements(dst.storage().span()),
          {side_of(weight, dst.dtype(), dst.device()), Encoding::of(dst.dtype()),
           place.layout.value(), false},
          {}, moves);
  return detail::Decoding(moves.at(0));
}

void run_decode(const Arguments& arguments) {
  const std::filesystem::path path = arguments[0];
  const auto contents = checkpoint::decoded(
      std::make_shared<checkpoint::Contents>(checkpoint::open_checkpoint(path, {})));
  const io::Source& file = *contents->files().front();
  const std::string bytes = file.read_text(0, file.size());
  const Storage stored(bytes.size() + detail::page_bytes, DType::uint8, Device::cuda());
  copy(stored.view(0, bytes.size()), Span(bytes.data(), bytes.size(), DType::uint8));

  std::vector<Array> results;
  std::vector<detail::Decoding> decodings;
  std::size_t moved = 0;
  for (const formats::Place& place : contents->places) {
    results.emplace_back(place.layout.value().shape(), DType::bfloat16, Device::cuda());
    decodings.push_back(decoding_of(place, stored, results.back()));
    moved += place.quantised->stored_bytes() + results.back().nbytes();
  }
  const Stream stream = Stream::legacy();
  const Speed speed = measure_queued(moved, stream, [&] {
    for (const detail::Decoding& decoding : decodings) {
      detail::backend().decode(decoding, detail::native(stream));
    }
  });
  const Checkpoint on_host(path, {.dequantize = true});
  verify(results.back().storage(), on_host.read(contents->tensors.back().name).storage());
  print_figure(arguments[1], "Tonnage", speed);
}

}  // namespace
}  // namespace tonnage::cli

int main(int argc, char** argv) {
  return tonnage::cli::run_benchmark(argc, argv, "CHECKPOINT WORK", tonnage::cli::run_decode);
}
