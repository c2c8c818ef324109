#include "support/cases.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <sstream>

#include "support/oracle.hpp"

namespace tonnage::test {
namespace {

void append(Bytes& bytes, const void* value, std::size_t size) {
  const auto* const first = static_cast<const std::byte*>(value);
  bytes.insert(bytes.end(), first, first + size);
}

/// `text` is hex, "nan", or two such parts with a colon between them.
void append_parsed(Bytes& bytes, const std::string& text, DType dtype) {
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, ':');) {
    const std::uint64_t bits = part == "nan" ? ~std::uint64_t{0} : std::stoull(part, nullptr, 16);
    append(bytes, &bits, part_size(dtype));
  }
}

using CasesByPair = std::map<std::pair<DType, DType>, Cases>;

/// Adds to `listed`.
CasesByPair read_cases(const char* path, CasesByPair listed = {}) {
  std::ifstream file(path);
  std::string line;
  EXPECT_TRUE(std::getline(file, line)) << path;
  while (std::getline(file, line)) {
    std::replace(line.begin(), line.end(), ',', ' ');
    std::array<std::string, 4> fields;
    std::istringstream(line) >> fields[0] >> fields[1] >> fields[2] >> fields[3];
    const DType from = parse_dtype(fields[0]);
    const DType to = parse_dtype(fields[1]);
    Cases& cases = listed.try_emplace({to, from}, Cases{to, from}).first->second;
    append_parsed(cases.input, fields[2], from);
    append_parsed(cases.expected, fields[3], to);
  }
  return listed;
}

/// A few significant bits, at any scale, give or take one in the last place.
std::uint64_t awkward_bits(std::mt19937_64& random, DType dtype) {
  const auto significand = static_cast<std::int64_t>(random()) >> (random() % 64);
  const std::uint64_t nudge = random() % 3 - 1;
  if (dtype < DType::float32) {
    return (static_cast<std::uint64_t>(significand) << (random() % 64)) + nudge;
  }
  const int scale = random() % 4 == 0 ? static_cast<int>(random() % 300) - 170
                                      : static_cast<int>(random() % 64) - 40;
  const double value = std::ldexp(static_cast<double>(significand), scale);
  return nudge + (part_size(dtype) == 4 ? std::bit_cast<std::uint32_t>(static_cast<float>(value))
                                        : std::bit_cast<std::uint64_t>(value));
}

Bytes generated_input(DType dtype) {
  const std::size_t size = element_size(dtype);
  Bytes input;
  if (size <= 2) {
    for (std::uint32_t bits = 0; bits < 1U << (8 * size); ++bits) {
      append(input, &bits, size);
    }
    return input;
  }
  input = random_bytes(4096 * size);
  std::mt19937_64 random(2);
  for (int part = 0; part < 32768; ++part) {
    const std::uint64_t bits = awkward_bits(random, dtype);
    append(input, &bits, part_size(dtype));
  }
  return input;
}

Bytes repeated(const Bytes& bytes, std::size_t size) {
  Bytes result;
  result.reserve(size);
  while (result.size() < size) {
    append(result, bytes.data(), std::min(bytes.size(), size - result.size()));
  }
  return result;
}

std::string hex(const std::byte* element, DType dtype) {
  std::vector<unsigned char> digits(element_size(dtype));
  std::memcpy(digits.data(), element, digits.size());
  return fmt::format("{} 0x{:02x}", name(dtype), fmt::join(digits.rbegin(), digits.rend(), ""));
}

}  // namespace

bool operator==(const Bytes& a, const Bytes& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

Bytes random_bytes(std::size_t size, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(size);
  for (std::size_t at = 0; at < size; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[at], &word, std::min<std::size_t>(8, size - at));
  }
  return bytes;
}

Cases Cases::resized(std::size_t size) const {
  return {to, from, repeated(input, size * element_size(from)),
          repeated(expected, size * element_size(to))};
}

testing::AssertionResult Cases::match(std::span<const std::byte> actual) const {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  const std::size_t step = element_size(to);
  constexpr std::size_t run = 512;
  for (std::size_t first = 0; first < actual.size(); first += run) {
    const std::size_t end = std::min(first + run, actual.size());
    if (std::memcmp(&actual[first], &expected[first], end - first) == 0) {
      continue;
    }
    for (std::size_t at = first; at < end; at += step) {
      if (std::memcmp(&actual[at], &expected[at], step) != 0 &&
          (to == from || !same_value(&actual[at], &expected[at], to))) {
        return testing::AssertionFailure()
               << fmt::format("element {} of {}: {} gave {}, not {}", at / step, size(),
                              hex(&input[at / step * element_size(from)], from),
                              hex(&actual[at], to), hex(&expected[at], to));
      }
    }
  }
  return testing::AssertionSuccess();
}

Cases listed_cases(DType to, DType from) {
  // The second file has inputs that other libraries are known to have converted wrongly.
  static const CasesByPair listed = read_cases(TONNAGE_TEST_DATA "/reported-casts.csv",
                                               read_cases(TONNAGE_TEST_DATA "/cast-vectors.csv"));
  return to == from ? Cases{to, from} : listed.at({to, from});
}

Cases all_cases(DType to, DType from) {
  Cases cases = listed_cases(to, from);
  const Bytes input = generated_input(from);
  append(cases.input, input.data(), input.size());
  for (std::size_t at = 0; at < input.size(); at += element_size(from)) {
    std::array<std::byte, 16> result{};
    convert_by_the_rules(result.data(), to, &input[at], from);
    append(cases.expected, result.data(), element_size(to));
  }
  return cases.resized(cases.size() | 1);
}

void for_every_pair(const std::function<void(const Cases&)>& check) {
  static CasesByPair made;
  for (const DType from : all_dtypes) {
    for (const DType to : all_dtypes) {
      if (!made.contains({to, from})) {
        made.emplace(std::pair{to, from}, all_cases(to, from));
      }
      SCOPED_TRACE(fmt::format("{} to {}", name(from), name(to)));
      check(made.at({to, from}));
      if (testing::Test::HasFailure()) {
        return;
      }
    }
  }
}

}  // namespace tonnage::test
