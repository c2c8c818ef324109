#include "bench/verify.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tonnage/error.hpp>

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

void verify(const std::map<std::string, Array>& layers, const Storage& weights) {
  std::size_t first = 0;
  for (const auto& [name, array] : layers) {
    verify(array.storage(), weights.view(first, array.size()));
    first += array.size();
  }
}

}  // namespace tonnage::cli
