// Regular expressions that match a model's modules under the names that a reader gives them.
//
// A module's name has a tower and a tail: "visual.blocks.0.mlp.fc1" has the tower "visual.blocks"
// and the tail "0.mlp.fc1", which starts with the number of its layer. Readers often rename a
// tower, as to "model.visual.blocks", and seldom a tail. So a pattern has the tail, and only as
// much of the tower as tells it from the other towers that have such a tail.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace tonnage::checkpoint {

class ModulePatterns {
 public:
  /// Matches every module that lies in no numbered layer.
  static constexpr std::string_view outside_layers = R"((?!(.*\.)?\d+\.).*)";

  /// No pattern will match one of `spared`.
  explicit ModulePatterns(const std::vector<std::string>& spared);

  void add(const std::string& module);
  /// Adds the module's whole layer. Returns false, adding nothing, if a spared module lies in it.
  bool add_layer_of(const std::string& module);

  /// In Python's syntax, to be matched from a name's start.
  std::vector<std::string> patterns() const;

 private:
  using Towers = std::set<std::string>;

  void add(const std::string& tower, const std::string& key, const std::string& pattern);

  /// The towers that have a spared module, by its tail and by the number of its layer.
  std::map<std::string, Towers> spared_;
  /// The patterns of tails, by the condition on their tower.
  std::map<std::string, std::set<std::string>> tails_;
};

}  // namespace tonnage::checkpoint
