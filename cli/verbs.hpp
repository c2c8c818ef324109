// The command's verbs. Each returns its report in both forms, and main prints one.
#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <vector>

namespace tonnage::cli {

using Json = nlohmann::json;

struct Report {
  Json json;
  std::string text;
  /// The process's exit status.
  int status = 0;
};

struct DiffOptions {
  /// A side's own key and variant override those in `opening`.
  struct Side {
    std::string path;
    std::optional<std::string> key;
    std::optional<std::string> variant;
  };

  std::array<Side, 2> sides;
  OpenOptions opening;
  std::vector<std::string> only;
  std::optional<double> tolerance;
  std::optional<double> relative_tolerance;
};

struct ReplayOptions {
  Device device = Device::cpu();
  std::optional<std::size_t> limit;
  std::string plot;  // Empty for none.
};

/// One line on standard error.
void note(std::string_view text);
/// A path as a report names it. A URL loses its password and its query, which may be a signature.
std::string without_secrets(const std::string& path);

Report info();
Report inspect(const std::string& path, OpenOptions opening);
/// `force` accepts a damaged tensor, and a pattern to keep that matches nothing.
Report load(const std::string& path, const OpenOptions& opening,
            const std::vector<std::string>& only, LoadOptions options, bool force);
Report convert(const std::string& in, const OpenOptions& opening, const std::string& out,
               const std::vector<std::string>& only, SaveOptions options);
/// The status is 0 if the tensors agree, and else 1.
Report diff(const DiffOptions& options);
Report replay(const std::string& path, const ReplayOptions& options);
/// `bytes` is the size of the wider side of each timed copy.
Report bench(std::size_t bytes);

}  // namespace tonnage::cli
