#include "synthetic.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <tonnage/error.hpp>

#include "core/sizes.hpp"
#include "cpu/workers.hpp"

namespace tonnage::cli {

Storage random_weights(std::size_t size) {
  Storage weights(size, DType::float32);
  constexpr std::size_t run = detail::mib;
  cpu::parallel_for(detail::divide_up(size, run), cpu::thread_count(), [&](std::size_t index) {
    std::mt19937 random(index);
    std::generate_n(
        static_cast<float*>(weights.data()) + index * run, std::min(run, size - index * run),
        [&] { return static_cast<float>(static_cast<std::int32_t>(random())) * 0x1p-31F; });
  });
  return weights;
}

void write_synthetic_checkpoint(const std::filesystem::path& path, const Storage& weights) {
  constexpr std::size_t width = 1024;
  constexpr std::array rows{1, 3 * 1024, 3, 1024, 1, 1, 4 * 1024, 4, 4 * 1024, 1};  // Of one layer.
  nlohmann::json header;
  for (std::size_t index = 0, first = 0; first < weights.size(); ++index) {
    const std::size_t size = std::min(width * rows.at(index % rows.size()), weights.size() - first);
    header[fmt::format("layers.{:05}.{}", index / rows.size(), index % rows.size())] = {
        {"dtype", "F32"},
        {"shape", size % width == 0 ? std::vector{size / width, width} : std::vector{size}},
        {"data_offsets", {4 * first, 4 * (first + size)}}};
    first += size;
  }
  std::string text = header.dump();
  text.resize(detail::round_up(text.size(), 8), ' ');
  const std::uint64_t length = text.size();

  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << text;
  file.write(static_cast<const char*>(weights.data()),
             static_cast<std::streamsize>(weights.nbytes()));
  file.close();
  if (!file) {
    throw SystemError(fmt::format("{}: can't write", path.native()), errno);
  }
}

}  // namespace tonnage::cli
