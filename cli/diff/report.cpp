#include "diff/report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <map>
#include <string_view>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/text.hpp>
#include <tuple>

namespace tonnage::cli {
namespace {

using detail::count_of;
using detail::printable;

/// The text lists this many of what doesn't affect the verdict, and the JSON lists all.
constexpr std::size_t most_asides = 5;

/// JSON has no NaN and no infinity, so those are strings.
Json json_of(double number) {
  if (std::isfinite(number)) {
    return number;
  }
  return std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity";
}

Json json_of(const Scalar& value) {
  const detail::DTypeTraits& traits = detail::traits(value.dtype());
  if (traits.is_complex) {
    const auto number = value.as<std::complex<double>>();
    return Json::array({json_of(number.real()), json_of(number.imag())});
  }
  if (traits.is_float()) {
    return json_of(value.as<double>());
  }
  return traits.is_signed ? Json(value.as<std::int64_t>()) : Json(value.as<std::uint64_t>());
}

/// Has enough digits to tell the value from its neighbours.
std::string text_of(const Scalar& value) {
  const detail::DTypeTraits& traits = detail::traits(value.dtype());
  if (!traits.is_float()) {
    return json_of(value).dump();
  }
  const auto part = [&](double number) {
    return traits.part_size == sizeof(double) ? fmt::to_string(number)
                                              : fmt::to_string(static_cast<float>(number));
  };
  const auto number = value.as<std::complex<double>>();
  return traits.is_complex ? fmt::format("({}, {})", part(number.real()), part(number.imag()))
                           : part(number.real());
}

std::size_t element_count(const TensorPair& pair) {
  return pair.tensors[0]->nbytes / element_size(pair.tensors[0]->dtype);
}

bool agrees(const TensorPair& pair, const Comparison& comparison) {
  return comparison.tolerance ? pair.is_comparable() && pair.difference.beyond_tolerance == 0
                              : pair.difference.is_identical;
}

Json json_of(const TensorPair& pair, const Comparison& comparison) {
  const auto [a, b] = pair.tensors;
  Json json{{"name", a->name},
            {"agrees", agrees(pair, comparison)},
            {"dtypes", Json::array({a->encoding().name, b->encoding().name})},
            {"shapes", Json::array({a->shape_of_numbers(), b->shape_of_numbers()})},
            {"compared", nullptr},
            {"largest", nullptr}};
  if (pair.is_comparable()) {
    json.update({{"compared", pair.is_encoded() ? "bytes" : "numbers"},
                 {"elements", element_count(pair)},
                 {"unequal", pair.difference.unequal},
                 {"beyond_tolerance", pair.difference.beyond_tolerance}});
  }
  if (const auto& largest = pair.difference.largest; largest && !pair.is_encoded()) {
    json["largest"] = {{"difference", json_of(largest->distance)},
                       {"index", largest->indices},
                       {"values", Json::array({json_of(largest->a), json_of(largest->b)})}};
  }
  return json;
}

std::string describe_elements(const TensorPair& pair, const Comparison& comparison) {
  const auto [a, b] = pair.tensors;
  const Difference& difference = pair.difference;
  if (a->shape_of_numbers() != b->shape_of_numbers()) {
    return fmt::format("shapes {} and {}", a->shape_of_numbers(), b->shape_of_numbers());
  }
  if (!pair.is_comparable()) {
    return "not compared as numbers, which needs --dequantize and an encoding that it decodes";
  }
  if (pair.is_encoded()) {
    return fmt::format("{} of {} unequal, in {} that is not decoded", difference.unequal,
                       count_of(element_count(pair), "byte"), a->encoding().name);
  }
  if (!difference.largest) {
    return a->dtype == b->dtype ? "equal numbers with other bits, such as 0 and -0"
                                : "equal numbers";
  }
  const Difference::Largest& largest = *difference.largest;
  return fmt::format("{} of {} unequal{}; largest difference {:.6g} at {}: {} and {}",
                     difference.unequal, element_count(pair),
                     comparison.tolerance
                         ? fmt::format(", {} beyond the tolerance", difference.beyond_tolerance)
                         : "",
                     largest.distance, largest.indices, text_of(largest.a), text_of(largest.b));
}

/// Empty if both sides have one encoding.
std::string describe_dtypes(const TensorPair& pair) {
  const auto [a, b] = pair.tensors;
  return &a->encoding() == &b->encoding()
             ? ""
             : fmt::format("{} and {}", a->encoding().name, b->encoding().name);
}

/// The pairs that aren't identical. Those that disagree come first. Within either group, those with
/// no numbers to compare lead, and then the largest difference.
std::vector<const TensorPair*> ranked_pairs(const Comparison& comparison) {
  std::vector<const TensorPair*> pairs;
  for (const TensorPair& pair : comparison.pairs) {
    if (!pair.difference.is_identical) {
      pairs.push_back(&pair);
    }
  }
  std::ranges::sort(pairs, {}, [&](const TensorPair* pair) {
    const bool has_numbers = pair->is_comparable() && !pair->is_encoded();
    const auto& largest = pair->difference.largest;
    return std::tuple(agrees(*pair, comparison), has_numbers,
                      has_numbers && largest ? -largest->distance : 0, pair);
  });
  return pairs;
}

void add_unpaired(Report& report, const Comparison::Side& side, const std::string& key) {
  Json& list = report.json[key] = Json::array();
  for (const TensorInfo* const tensor : side.unpaired) {
    const std::string_view dtype = tensor->encoding().name;
    const Shape& shape = tensor->shape_of_numbers();
    list.push_back({{"name", tensor->name}, {"dtype", dtype}, {"shape", shape}});
    report.text += fmt::format("only in {}: {}  {} {}\n", printable(side.path),
                               printable(tensor->name), dtype, shape);
  }
}

void add_left_out(Report& report, const Comparison::Side& side, const std::string& key) {
  Json& list = report.json[key] = Json::array();
  std::vector<std::string> shown;
  for (const auto& [name, what] : side.left_out) {
    list.push_back({{"name", name}, {"what", what}});
    shown.push_back(fmt::format("{} ({})", detail::quote(name), printable(what)));
  }
  if (!shown.empty()) {
    report.text += fmt::format("not compared in {}: {}\n", printable(side.path),
                               detail::some_of(shown, most_asides));
  }
}

/// Returns the number of pairs that agree without being identical.
std::size_t add_differences(Report& report, const Comparison& comparison) {
  Json& list = report.json["differences"] = Json::array();
  std::size_t close = 0;
  std::map<std::string, std::size_t> unlisted;  // By their dtypes.
  for (const TensorPair* const pair : ranked_pairs(comparison)) {
    list.push_back(json_of(*pair, comparison));
    const std::string dtypes = describe_dtypes(*pair);
    const std::string lead = dtypes.empty() ? "" : dtypes + "; ";
    const bool is_close = agrees(*pair, comparison);
    if (is_close && ++close > most_asides) {
      ++unlisted[dtypes.empty() ? "" : ", of " + dtypes];
    } else {
      report.text += fmt::format("{}: {}  {}{}\n", is_close ? "within tolerance" : "differs",
                                 printable(pair->tensors[0]->name), lead,
                                 describe_elements(*pair, comparison));
    }
  }
  for (const auto& [dtypes, count] : unlisted) {
    report.text += fmt::format("within tolerance: {}{}\n", count_of(count, "more tensor"), dtypes);
  }
  return close;
}

}  // namespace

Report report_on(const Comparison& comparison) {
  const auto& [a, b] = comparison.sides;
  const auto& tolerance = comparison.tolerance;
  Report report{{{"a", a.path},
                 {"b", b.path},
                 {"tolerance", tolerance ? Json(tolerance->absolute) : Json()},
                 {"relative_tolerance", tolerance ? Json(tolerance->relative) : Json()}},
                ""};
  add_unpaired(report, a, "only_in_a");
  add_unpaired(report, b, "only_in_b");
  const std::size_t close = add_differences(report, comparison);
  add_left_out(report, a, "left_out_of_a");
  add_left_out(report, b, "left_out_of_b");

  const std::size_t identical = comparison.pairs.size() - report.json["differences"].size();
  const std::size_t different = comparison.pairs.size() - identical - close;
  const std::size_t unpaired = a.unpaired.size() + b.unpaired.size();
  report.status = different + unpaired == 0 ? 0 : 1;
  report.json.update({{"agree", report.status == 0},
                      {"identical", identical},
                      {"within_tolerance", close},
                      {"different", different}});
  report.text += fmt::format("{}: {} identical",
                             count_of(comparison.pairs.size() + unpaired, "tensor"), identical);
  const auto add_count = [&](std::size_t count, std::string_view what) {
    report.text += count == 0 ? "" : fmt::format(", {} {}", count, what);
  };
  add_count(close, "within tolerance");
  add_count(different, "different");
  add_count(unpaired, "on one side only");
  report.text += '\n';
  return report;
}

}  // namespace tonnage::cli
