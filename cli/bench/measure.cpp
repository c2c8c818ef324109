#include "bench/measure.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <random>
#include <tonnage/copy.hpp>
#include <tonnage/error.hpp>

#include "stopwatch.hpp"
#include "synthetic.hpp"

namespace tonnage::cli {
namespace {

Scalar element(const Storage& host, std::size_t index) {
  return {host.dtype(),
          static_cast<const std::byte*>(host.data()) + index * element_size(host.dtype())};
}

/// Equal, with all NaNs alike.
bool same(const Scalar& a, const Scalar& b) {
  if (std::memcmp(a.data(), b.data(), element_size(a.dtype())) == 0) {
    return true;
  }
  const auto x = cast<std::complex<double>>(a);
  const auto y = cast<std::complex<double>>(b);
  const auto both_nan = [](double p, double q) { return std::isnan(p) && std::isnan(q); };
  const bool real = both_nan(x.real(), y.real());
  const bool imaginary = both_nan(x.imag(), y.imag());
  return (real && imaginary) || (real && x.imag() == y.imag()) ||
         (imaginary && x.real() == y.real());
}

[[noreturn]] void wrong(const Storage& actual, const Storage& source) {
  throw Error(fmt::format("bench: {} on {} to {} on {} gave a wrong result", name(source.dtype()),
                          source.device().name(), name(actual.dtype()), actual.device().name()));
}

}  // namespace

const char* verdict(double ratio, Target target) {
  if (ratio < target.must) {
    return "falls short";
  }
  return ratio < target.aim ? "met" : "aim met";
}

Speed measure(std::size_t bytes, const std::function<void()>& work,
              const std::function<void()>& prepare) {
  std::array<double, 7> speeds{};
  prepare();
  work();
  for (double& speed : speeds) {
    prepare();
    const Stopwatch stopwatch;
    work();
    speed = static_cast<double>(bytes) / stopwatch.seconds() / 1e9;
  }
  std::sort(speeds.begin(), speeds.end());
  return {speeds[speeds.size() / 2], speeds.front(), speeds.back()};
}

void verify_samples(const Storage& actual, const Storage& source) {
  const std::size_t window = std::min<std::size_t>(source.size(), 4096);
  const std::size_t last = source.size() - window;
  for (const std::size_t first : {std::size_t{0}, last / 2, last}) {
    const Storage got = actual.view(first, window).to(Device::cpu());
    const Storage given = source.view(first, window).to(Device::cpu());
    for (std::size_t index = 0; index < window; ++index) {
      if (!same(element(got, index), element(given, index).to(got.dtype()))) {
        wrong(actual, source);
      }
    }
  }
}

void verify(const Storage& actual, const Storage& source) {
  verify_samples(actual, source);
  const Storage got = actual.to(Device::cpu());
  const Storage expected = source.to(Device::cpu()).to(actual.dtype());
  if (std::memcmp(got.data(), expected.data(), got.nbytes()) != 0) {
    wrong(actual, source);
  }
}

Speed measure_copy(std::size_t bytes, const Storage& dst, const Storage& src) {
  dst.fill(0);
  const Speed speed = measure(bytes, [&] { copy(dst, src); });
  verify(dst, src);
  return speed;
}

// The file loses its name at once, so that nothing is left behind however the program ends.
CachedCheckpoint::CachedCheckpoint(const Storage& weights)
    : weights_(weights),
      file_(save(scratch_name(std::filesystem::temp_directory_path()), as_layers(weights)).back()) {
  std::filesystem::remove(std::filesystem::read_symlink(path()));
}

std::string CachedCheckpoint::path() const {
  return fmt::format("/proc/self/fd/{}", file_.descriptor());
}

void CachedCheckpoint::evict() const {
  if (const int error = posix_fadvise(file_.descriptor(), 0, 0, POSIX_FADV_DONTNEED); error != 0) {
    throw SystemError(file_.name(), error);
  }
}

std::filesystem::path scratch_name(const std::filesystem::path& folder) {
  return folder / fmt::format("tonnage-bench-{:08x}.safetensors", std::random_device()());
}

void verify(const std::map<std::string, Array>& layers, const Storage& weights) {
  std::size_t first = 0;
  for (const auto& [name, array] : layers) {
    verify(array.storage(), weights.view(first, array.size()));
    first += array.size();
  }
}

Speed CachedCheckpoint::measure_load(const LoadOptions& options, Cache cache) const {
  std::map<std::string, Array> arrays;
  const auto discard = [&] {
    for (const auto& [name, array] : arrays) {
      // The next load gets this memory, and must not find it right already.
      array.storage().fill(0);
    }
    arrays.clear();
    if (cache == Cache::cold) {
      evict();
    }
  };
  const Speed speed = measure(
      weights_.nbytes(), [&] { arrays = load(path(), options); }, discard);
  verify(arrays, weights_);
  return speed;
}

}  // namespace tonnage::cli
