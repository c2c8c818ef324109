#include "checkpoint/module_patterns.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>

#include "formats/common.hpp"

namespace tonnage::checkpoint {
namespace {

using formats::has_form;

struct ModuleName {
  explicit ModuleName(const std::string& name) : tail(name) {
    while (!tail.empty() && !has_form(tail, "+([0-9]).*")) {
      tail.erase(0, std::min(tail.find('.'), tail.size() - 1) + 1);
    }
    tower = name.substr(0, name.size() - tail.size());
    layer = tail.substr(0, tail.find('.'));
  }

  std::string tower;
  /// Both are empty outside the numbered layers.
  std::string tail;
  std::string layer;
};

std::string as_regex(std::string_view text) {
  std::string pattern;
  for (const char next : text) {
    pattern.append(
        std::string_view(R"(\.^$*+?()[]{}|)").find(next) != std::string_view::npos ? 1 : 0, '\\');
    pattern += next;
  }
  return pattern;
}

/// Readers swap these words for each other.
constexpr std::string_view any_vision_word = R"([^.]*(vision|visual|vit)[^.]*)";

/// A pattern for each of a tower's words, without those that readers add and drop freely.
std::set<std::string> telling_words(std::string_view tower) {
  std::set<std::string> words;
  for (std::size_t dot = 0; (dot = tower.find('.')) != std::string_view::npos;
       tower.remove_prefix(dot + 1)) {
    const std::string_view word = tower.substr(0, dot);
    if (has_form(word, "*@(vision|visual|vit)*")) {
      words.emplace(any_vision_word);
    }
    if (!has_form(word, "@(model|layer?(s)|block?(s))")) {
      words.insert(as_regex(word));
    }
  }
  return words;
}

/// A lookahead that holds for `tower` and not for `other`.
std::string tower_condition(const std::string& tower, const std::string& other) {
  const std::set<std::string> ours = telling_words(tower);
  const std::set<std::string> theirs = telling_words(other);
  const std::string vision(any_vision_word);
  if (ours.contains(vision) != theirs.contains(vision)) {
    return fmt::format(R"((?{}(.*\.)?{}\.))", ours.contains(vision) ? '=' : '!', vision);
  }
  std::vector<std::string> words;
  std::ranges::set_difference(ours, theirs, std::back_inserter(words));
  const bool has_own = !words.empty();
  if (!has_own) {
    std::ranges::set_difference(theirs, ours, std::back_inserter(words));
  }
  if (words.empty()) {
    // The longer name may end in the shorter one.
    const bool is_longer = tower.size() > other.size();
    return fmt::format(R"((?{}(.*\.)?{}\d))", is_longer ? '=' : '!',
                       as_regex(is_longer ? tower : other));
  }
  return fmt::format(R"((?{}(.*\.)?({})\.))", has_own ? '=' : '!', fmt::join(words, "|"));
}

}  // namespace

ModulePatterns::ModulePatterns(const std::vector<std::string>& spared) {
  for (const std::string& module : spared) {
    const ModuleName name(module);
    spared_[name.tail].insert(name.tower);
    spared_[name.layer].insert(name.tower);
  }
}

void ModulePatterns::add(const std::string& module) {
  if (const ModuleName name(module); !name.tail.empty()) {
    add(name.tower, name.tail, as_regex(name.tail));
  }
}

bool ModulePatterns::add_layer_of(const std::string& module) {
  const ModuleName name(module);
  if (spared_[name.layer].contains(name.tower)) {
    return false;
  }
  add(name.tower, name.layer, name.layer + R"(\..*)");
  return true;
}

void ModulePatterns::add(const std::string& tower, const std::string& key,
                         const std::string& pattern) {
  std::set<std::string> conditions;
  for (const std::string& other : spared_[key]) {
    conditions.insert(tower_condition(tower, other));
  }
  tails_[fmt::to_string(fmt::join(conditions, ""))].insert(pattern);
}

std::vector<std::string> ModulePatterns::patterns() const {
  std::vector<std::string> patterns;
  for (const auto& [condition, tails] : tails_) {
    patterns.push_back(
        fmt::format(R"({}((?!\d+\.)[^.]+\.)*({})$)", condition, fmt::join(tails, "|")));
  }
  return patterns;
}

}  // namespace tonnage::checkpoint
