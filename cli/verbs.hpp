// The command's verbs. Each returns its report in both forms, and main prints one.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <tonnage/checkpoint.hpp>

namespace tonnage::cli {

using Json = nlohmann::json;

struct Report {
  Json json;
  std::string text;
};

Report info();
Report inspect(const std::string& path);
Report load(const std::string& path, const LoadOptions& options);
/// `bytes` is the size of the wider side of each timed copy.
Report bench(std::size_t bytes);

}  // namespace tonnage::cli
