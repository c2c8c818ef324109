// Where transformers doesn't take a model's matrices for what their names in the file suggest.
//
// It renames, splits and ties some modules as it loads them, and builds others as something that it
// can't quantise. A model's config names the architectures of the model and of its parts, and this
// has the exceptions for each. tests/python/test_architectures.py checks them against every
// architecture of the installed transformers.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tonnage::checkpoint {

enum class Effect {
  ruled_out,  // The model can't be loaded in this scheme if it has that tensor.
  left,       // That weight can't be loaded quantised.
  renamed,    // A config can't name that weight's module, as it has another name within its layer.
  hidden,     // A config can't name that weight's module, and not its layer either.
  unlisted,   // See `unlisted_modules`.
};

class Architecture {
 public:
  /// The exceptions of these model types, for fp8 by blocks or by channels.
  Architecture(std::span<const std::string_view> model_types, bool by_blocks);

  bool has(Effect effect, const std::string& tensor) const;
  /// Regular expressions for modules that are never quantised, and that no tensor is named after.
  std::vector<std::string> unlisted_modules() const;

 private:
  struct Exception;

  std::vector<const Exception*> exceptions_;
};

}  // namespace tonnage::checkpoint
