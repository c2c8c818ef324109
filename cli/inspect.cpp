#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/urls.hpp>

#include "verbs.hpp"

namespace tonnage::cli {

Report inspect(const std::string& path, OpenOptions opening) {
  using detail::format_bytes;
  using detail::printable;
  opening.skip_objects = true;
  const Checkpoint checkpoint(path, opening);
  constexpr std::size_t widest_column = 72;
  const std::vector<TensorInfo>& tensors = checkpoint.tensors();
  const std::vector<std::size_t> ties = checkpoint.ties();
  std::size_t column = 0;
  std::size_t bytes = 0;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    column = std::clamp(tensors[at].name.size(), column, widest_column);
    bytes += ties[at] != at ? 0 : tensors[at].nbytes;
  }

  Report report{{{"file", without_secrets(path)},
                 {"bytes", bytes},
                 {"metadata", checkpoint.metadata()},
                 {"tensors", Json::array()}},
                fmt::format("{}: {}, {}\n", detail::shown(path),
                            detail::count_of(tensors.size(), "tensor"), format_bytes(bytes))};
  const Metadata types = checkpoint.metadata_types();
  for (const auto& [key, value] : checkpoint.metadata()) {
    const bool is_text = !types.contains(key) || types.at(key) == "string";
    // JSON has no NaN and no infinity, so a value with one stays text.
    if (Json typed = is_text ? Json() : Json::parse(value, nullptr, false);
        !is_text && !typed.is_discarded()) {
      report.json["metadata"][key] = std::move(typed);
    }
    constexpr std::size_t longest_list = 200;  // A tokenizer's take megabytes.
    const std::size_t cut = is_text ? std::string::npos : value.find(',', longest_list);
    report.text +=
        fmt::format("metadata {}: {}{}\n", printable(key), printable(value.substr(0, cut)),
                    cut == std::string::npos ? "" : ",...]");
  }
  if (!types.empty()) {
    report.json["metadata_types"] = types;
  }
  for (const auto& [name, what] : checkpoint.left_out()) {
    report.json["left_out"].push_back({{"name", name}, {"what", what}});
  }
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const TensorInfo& tensor = tensors[at];
    const std::string_view dtype = tensor.encoding().name;
    const Shape& shape = tensor.shape_of_numbers();
    report.json["tensors"].push_back(
        {{"name", tensor.name}, {"dtype", dtype}, {"shape", shape}, {"bytes", tensor.nbytes}});
    report.text += fmt::format("{:{}}  {:13}  {:>10}  {}", printable(tensor.name), column, dtype,
                               format_bytes(tensor.nbytes), shape);
    if (ties[at] != at) {
      report.json["tensors"].back()["tied_to"] = tensors[ties[at]].name;
      report.text += "  tied to " + printable(tensors[ties[at]].name);
    }
    report.text += '\n';
  }
  return report;
}

}  // namespace tonnage::cli
