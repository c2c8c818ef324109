#include "formats/scheme.hpp"

// Matching recurses through a pattern's states, so their number must fit a thread's stack.
#define _GLIBCXX_REGEX_STATE_LIMIT 4000  // NOLINT(*-reserved-identifier,cert-dcl*)

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <regex>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>

namespace tonnage::formats {
namespace {

constexpr std::size_t max_forms = 1000;
constexpr std::size_t max_target_patterns = 1000;
constexpr std::size_t max_pattern_bytes = 2000;

/// Python's patterns mean the same in ECMAScript, or fail to compile, but for \A and \Z.
std::regex compiled_target(const std::string& pattern) {
  try {
    if (pattern.size() <= max_pattern_bytes && pattern.find("\\A") == std::string::npos &&
        pattern.find("\\Z") == std::string::npos) {
      return std::regex(pattern, std::regex::nosubs | std::regex::ECMAScript |
                                     std::regex_constants::__polynomial);
    }
  } catch (const std::regex_error&) {  // NOLINT(*-empty-catch): it is refused below.
  }
  throw FormatError(
      fmt::format("the quantisation's config has the target {}, which Tonnage can't match",
                  detail::quote("re:" + pattern)));
}

}  // namespace

/// In the order of `by_pattern_`, which is the order in which compressed-tensors tries them.
struct Scheme::Patterns : std::vector<std::pair<std::regex, Numbers>> {};

void refuse_scheme(std::string_view obstacle) {
  throw FormatError(
      fmt::format("the model is quantised with {}, which Tonnage can't decode", obstacle));
}

void Scheme::add_to(Numbers& numbers, const Form& form) {
  const auto number = static_cast<std::size_t>(std::ranges::find(forms_, form) - forms_.begin());
  if (number == max_forms) {
    refuse_scheme(fmt::format("over {} different settings", max_forms));
  }
  if (number == forms_.size()) {
    forms_.push_back(form);
  }
  if (std::ranges::count(numbers, number) == 0) {
    numbers.push_back(number);
  }
}

void Scheme::add(const Form& form) { add_to(for_others_, form); }

void Scheme::add(const Form& form, const std::string& target) {
  const bool has_patterns = method == Method::compressed_tensors;
  if (has_patterns && target.starts_with("re:")) {
    add_to(by_pattern_[target.substr(3)], form);
    return;
  }
  add_to(by_name_[target], form);
  if (has_patterns && std::isupper(static_cast<unsigned char>(target[0])) != 0) {
    add(form);
  }
}

void Scheme::finish() {
  if (!forms_.empty() &&
      std::ranges::none_of(forms_, [](const Form& form) { return form.obstacle.empty(); })) {
    refuse_scheme(forms_[0].obstacle);
  }
  if (forms_.size() < 2) {
    return;
  }
  if (by_pattern_.size() > max_target_patterns) {
    refuse_scheme(fmt::format("over {} patterns as targets", max_target_patterns));
  }
  const auto patterns = std::make_shared<Patterns>();
  for (const auto& [pattern, numbers] : by_pattern_) {
    patterns->emplace_back(compiled_target(pattern), numbers);
  }
  patterns_ = patterns;
}

// ModelOpt may name all of a layer's experts at once, and ComfyUI leaves out a model's prefix.
const Scheme::Numbers* Scheme::numbers_by_name(std::string_view module) const {
  while (true) {
    if (const auto found = by_name_.find(module); found != by_name_.end()) {
      return &found->second;
    }
    if (module.find('.') == std::string_view::npos ||
        (method != Method::modelopt && method != Method::comfy)) {
      return nullptr;
    }
    module = method == Method::comfy ? module.substr(module.find('.') + 1)
                                     : module.substr(0, module.rfind('.'));
  }
}

std::vector<Form> Scheme::forms_for(std::string_view module) const {
  const Numbers* numbers = numbers_by_name(module);
  for (std::size_t at = 0; numbers == nullptr && patterns_ && at < patterns_->size(); ++at) {
    const auto& [pattern, its_numbers] = (*patterns_)[at];
    if (std::regex_search(module.begin(), module.end(), pattern,
                          std::regex_constants::match_continuous)) {
      numbers = &its_numbers;
    }
  }
  if (numbers == nullptr && for_others_.empty() && method != Method::comfy) {
    return forms_;
  }
  std::vector<Form> forms;
  for (const std::size_t number : numbers != nullptr ? *numbers : for_others_) {
    forms.push_back(forms_[number]);
  }
  return forms;
}

}  // namespace tonnage::formats
