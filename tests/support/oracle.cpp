#include "support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

namespace tonnage::test {
namespace {

using Real = long double;
static_assert(std::numeric_limits<Real>::digits >= 64, "every dtype's values must be exact");

template <class T>
T get(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

template <class T>
void put(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof(T));
}

/// A small float's magnitudes by code, up to the code that an overflow gives. Infinity stands
/// there as the next power of two.
template <int Exponent, int Mantissa, bool HasInfinity>
const std::vector<Real>& magnitudes(SmallFloat<Exponent, Mantissa, HasInfinity> /*format*/) {
  static const std::vector<Real> table = [] {
    const int steps = 1 << Mantissa;
    const int last = HasInfinity ? ((1 << Exponent) - 1) * steps : (1 << Exponent) * steps - 2;
    std::vector<Real> values{0};
    Real step = std::ldexp(Real{1}, 2 - (1 << (Exponent - 1)) - Mantissa);
    for (int code = 1; code <= last; ++code) {
      values.push_back(values.back() + step);
      step *= code > steps && code % steps == 0 ? 2 : 1;
    }
    return values;
  }();
  return table;
}

template <class T>
constexpr unsigned sign_bit = 1U << (8 * sizeof(T) - 1);

template <class T>
Real decode(const std::byte* at) {
  if constexpr (std::is_same_v<T, bool>) {
    return *at != std::byte{0} ? 1 : 0;
  } else if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<Real>(get<T>(at));
  } else {
    const std::vector<Real>& table = magnitudes(T{});
    const unsigned bits = get<T>(at).bits;
    const unsigned code = bits % sign_bit<T>;
    if (code >= table.size()) {
      return NAN;
    }
    const bool infinite = code == table.size() - 1 && !std::is_same_v<T, Float8E4M3FN>;
    return (infinite ? Real{INFINITY} : table[code]) * (bits == code ? 1 : -1);
  }
}

template <class T>
unsigned nearest_code(Real value) {
  const std::vector<Real>& table = magnitudes(T{});
  if (std::isnan(value)) {
    return sign_bit<T> - 1;
  }
  const Real size = std::min(std::fabs(value), table.back());
  auto code =
      static_cast<unsigned>(std::lower_bound(table.begin(), table.end(), size) - table.begin());
  if (table[code] != size) {
    const Real middle = (table[code - 1] + table[code]) / 2;
    code -= size < middle || (size == middle && code % 2 == 1) ? 1 : 0;
  }
  return code + (std::signbit(value) ? sign_bit<T> : 0);
}

template <class T>
void encode(std::byte* at, Real value, bool from_integer) {
  if constexpr (std::is_same_v<T, bool>) {
    put(at, value != 0);
  } else if constexpr (std::is_floating_point_v<T>) {
    put(at, static_cast<T>(value));
  } else if constexpr (!std::is_integral_v<T>) {
    put(at, static_cast<decltype(T::bits)>(nearest_code<T>(value)));
  } else if (from_integer) {
    put(at, static_cast<T>(static_cast<std::uint64_t>(value < 0 ? value + 0x1p64L : value)));
  } else {
    using Limits = std::numeric_limits<T>;
    put(at, static_cast<T>(
                std::isnan(value) ? 0 : std::clamp<Real>(value, Limits::min(), Limits::max())));
  }
}

struct Codec {
  Real (*decode)(const std::byte*);
  void (*encode)(std::byte*, Real, bool);
  std::size_t part_size;
  bool is_integer;
  bool is_complex = false;
};

template <class T>
constexpr Codec codec_of{&decode<T>, &encode<T>, sizeof(T), std::is_integral_v<T>};
template <class T>
constexpr Codec codec_of<std::complex<T>>{&decode<T>, &encode<T>, sizeof(T), false, true};

const Codec& codec(DType dtype) {
  static constexpr auto codecs =
      detail::dtype_column([]<class T>(detail::DTypeRow<T>) { return codec_of<T>; });
  return codecs.at(static_cast<std::size_t>(dtype));
}

}  // namespace

void convert_by_the_rules(std::byte* dst, DType to, const std::byte* src, DType from) {
  if (to == from) {
    std::memcpy(dst, src, element_size(to));
    return;
  }
  const Codec& source = codec(from);
  const Codec& target = codec(to);
  const Real real = source.decode(src);
  const Real imaginary = source.is_complex ? source.decode(src + source.part_size) : 0;
  target.encode(dst, to == DType::bool_ && real == 0 ? imaginary : real, source.is_integer);
  if (target.is_complex) {
    target.encode(dst + target.part_size, imaginary, false);
  }
}

bool same_value(const std::byte* a, const std::byte* b, DType dtype) {
  const Codec& parts = codec(dtype);
  for (std::size_t at = 0; at < element_size(dtype); at += parts.part_size) {
    if (std::memcmp(a + at, b + at, parts.part_size) != 0 &&
        !(std::isnan(parts.decode(a + at)) && std::isnan(parts.decode(b + at)))) {
      return false;
    }
  }
  return true;
}

std::size_t part_size(DType dtype) { return codec(dtype).part_size; }

}  // namespace tonnage::test
