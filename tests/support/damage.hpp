// Damages a small file in many ways, so that a parser meets them all under the sanitizers.
#pragma once

#include <gmock/gmock.h>

#include <array>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <tonnage/checkpoint.hpp>

#include "support/files.hpp"

namespace tonnage::test {

using BytesByName = std::map<std::string, std::string>;

inline BytesByName loaded_bytes(const std::filesystem::path& path,
                                const OpenOptions& options = {}) {
  BytesByName tensors;
  for (const auto& [name, array] : Checkpoint(path, options).load()) {
    tensors[name] = std::string_view(static_cast<const char*>(array.data()), array.nbytes());
  }
  return tensors;
}

/// Nothing if the file is refused, which must be in one line that starts with its name.
inline std::optional<BytesByName> loaded_unless_refused(const std::string& name,
                                                        std::string_view contents) {
  const TemporaryFolder folder("/dev/shm");  // A disk takes milliseconds to drop a file.
  const std::filesystem::path path = folder.write(name, contents);
  try {
    return loaded_bytes(path);
  } catch (const FormatError& error) {
    const std::string_view text = error.what();
    EXPECT_TRUE(text.starts_with(path.string() + ": ") && text.find('\n') == text.npos) << text;
    return std::nullopt;
  }
}

inline void expect_every_cut_refused(const std::string& name, std::string_view whole) {
  EXPECT_TRUE(loaded_unless_refused(name, whole));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_FALSE(loaded_unless_refused(name, whole.substr(0, size)))
        << "cut to " << size << " bytes";
  }
}

/// Copies of `good`, the same in every run. Each has up to three bytes changed: by one bit, to a
/// value at a limit, or to another of its bytes.
inline std::vector<std::string> mutants_of(const std::string& good, std::size_t count = 1000) {
  constexpr std::array limits{'\0', '\1', '\x7f', '\x80', '\xff'};
  std::mt19937 random(good.size());
  std::vector<std::string> mutants(count, good);
  for (std::string& mutant : mutants) {
    for (std::size_t changes = 1 + random() % 3; changes != 0; --changes) {
      char& byte = mutant[random() % good.size()];
      const std::array choices{static_cast<char>(byte ^ (1 << random() % 8)),
                               limits.at(random() % limits.size()), good[random() % good.size()]};
      byte = choices.at(random() % choices.size());
    }
  }
  return mutants;
}

/// The text with `to` in place of the first `from`. Throws if there is none.
inline std::string with_replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

}  // namespace tonnage::test
