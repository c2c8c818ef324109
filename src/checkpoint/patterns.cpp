#include "checkpoint/patterns.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/text.hpp>
#include <unordered_map>

namespace tonnage::checkpoint {
namespace {

/// Runs of characters that every name that matches the pattern has, and at least one, if empty.
std::vector<std::string> literals_of(std::string pattern) {
  if (const std::size_t first = pattern.find('['), last = pattern.rfind(']');
      last != std::string::npos && first < last) {
    pattern.erase(first + 1, last - first);  // The bracket that is left ends a literal.
  }
  std::vector<std::string> literals(1);
  for (const char next : pattern) {
    if (std::string_view("*?[\\").find(next) == std::string_view::npos) {
      literals.back() += next;
    } else if (!literals.back().empty()) {
      literals.emplace_back();
    }
  }
  if (literals.size() > 1 && literals.back().empty()) {
    literals.pop_back();
  }
  return literals;
}

/// Finds the few patterns that a name could match. It is a trie of one literal from each pattern:
/// the one that the fewest other patterns have, and of those the longest.
class PatternIndex {
 public:
  explicit PatternIndex(const std::vector<const std::string*>& patterns) {
    std::unordered_map<std::string, std::size_t> uses;
    for (const std::string* pattern : patterns) {
      for (const std::string& literal : literals_of(*pattern)) {
        ++uses[literal];
      }
    }
    const auto rank = [&](const std::string& literal) {
      return std::pair(uses[literal], -std::ssize(literal));
    };
    for (const std::string* pattern : patterns) {
      std::size_t node = 0;
      for (const char next : std::ranges::min(literals_of(*pattern), {}, rank)) {
        if (nodes_[node].characters.find(next) == std::string::npos) {
          nodes_[node].characters += next;
          nodes_[node].children.push_back(nodes_.size());
          nodes_.emplace_back();
        }
        node = nodes_[node].children[nodes_[node].characters.find(next)];
      }
      nodes_[node].patterns.push_back(pattern);
    }
  }

  /// Calls `visit` with each pattern that matches `name`, perhaps more than once.
  template <class Visit>
  void for_each_match(const std::string& name, const Visit& visit) const {
    const auto try_patterns = [&](const Node& node) {
      for (const std::string* pattern : node.patterns) {
        if (fnmatch(pattern->c_str(), name.c_str(), 0) == 0) {
          visit(*pattern);
        }
      }
    };
    try_patterns(nodes_[0]);
    for (std::size_t start = 0; nodes_.size() > 1 && start < name.size(); ++start) {
      const Node* node = nodes_.data();
      for (const char next : std::string_view(name).substr(start)) {
        const auto edge = std::ranges::find(node->characters, next);
        if (edge == node->characters.end()) {
          break;
        }
        node = &nodes_[node->children[static_cast<std::size_t>(edge - node->characters.begin())]];
        try_patterns(*node);
      }
    }
  }

 private:
  struct Node {
    /// The one that leads to each child.
    std::string characters;
    std::vector<std::size_t> children;
    /// Those whose literal ends here.
    std::vector<const std::string*> patterns;
  };

  std::vector<Node> nodes_{1};
};

template <class Named>
Matches match_names(std::span<const Named> named, const std::vector<std::string>& patterns) {
  Matches matches{std::vector<bool>(named.size()), {}};
  std::unordered_multimap<std::string_view, std::size_t> by_text;
  for (const std::string& pattern : patterns) {
    by_text.emplace(pattern, by_text.size());
  }
  std::vector<bool> is_used(patterns.size());
  for (std::size_t at = 0; !patterns.empty() && at < named.size(); ++at) {
    for (auto [same, end] = by_text.equal_range(named[at].name); same != end; ++same) {
      matches.tensors[at] = is_used[same->second] = true;
    }
  }
  std::vector<const std::string*> wild;
  for (std::size_t at = 0; at < patterns.size(); ++at) {
    if (!is_used[at] && patterns[at].find_first_of("*?[\\") != std::string::npos &&
        patterns[at].find('\0') == std::string::npos) {
      wild.push_back(&patterns[at]);
    }
  }
  const PatternIndex index(wild);
  for (std::size_t at = 0; at < named.size(); ++at) {
    index.for_each_match(named[at].name, [&](const std::string& pattern) {
      matches.tensors[at] = is_used[static_cast<std::size_t>(&pattern - patterns.data())] = true;
    });
  }
  for (std::size_t at = 0; at < patterns.size(); ++at) {
    if (!is_used[at]) {
      matches.unused.push_back(patterns[at]);
    }
  }
  return matches;
}

}  // namespace

Matches match(std::span<const TensorInfo> tensors, const std::vector<std::string>& patterns) {
  return match_names(tensors, patterns);
}

std::vector<bool> match(std::span<const formats::LeftOut> others,
                        const std::vector<std::string>& patterns) {
  return others.empty() ? std::vector<bool>() : match_names(others, patterns).tensors;
}

void Matches::check(const std::string& file, std::string_view purpose, bool force,
                    const WarningHandler& on_warning) const {
  for (const std::string& pattern : unused) {
    const std::string message = fmt::format("{}: the pattern {} {} matches no tensor", file,
                                            detail::quote(pattern), purpose);
    if (!force) {
      throw ValueError(message + "; it must match a whole name, as \"*norm*\" can");
    }
    if (on_warning) {
      on_warning(message);
    }
  }
}

}  // namespace tonnage::checkpoint

void tonnage::detail::check_keep(const std::string& file, std::span<const TensorInfo> tensors,
                                 const std::vector<std::string>& keep, bool force,
                                 const WarningHandler& on_warning) {
  checkpoint::match(tensors, keep).check(file, "to keep", force, on_warning);
}
