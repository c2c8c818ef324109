// Opens both checkpoints and pairs their tensors by name.
#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <tonnage/interop/text.hpp>

#include "diff/report.hpp"
#include "progress_bar.hpp"
#include "signals.hpp"
#include "verbs.hpp"

namespace tonnage::cli {
namespace {

std::optional<Tolerance> tolerance_of(const DiffOptions& options) {
  if (!options.tolerance && !options.relative_tolerance) {
    return std::nullopt;
  }
  const Tolerance tolerance{options.tolerance.value_or(0), options.relative_tolerance.value_or(0)};
  for (const double value : {tolerance.absolute, tolerance.relative}) {
    if (!std::isfinite(value) || value < 0) {
      throw ValueError(fmt::format("a tolerance must be finite and at least 0, not {}", value));
    }
  }
  return tolerance;
}

bool matches_pattern(const std::string& name, const std::string& pattern) {
  return name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

/// One side of the comparison.
struct OpenedSide {
  /// A decoded checkpoint refuses to read blocks that it can't decode, so their bytes come from
  /// the checkpoint as it is stored.
  const Checkpoint& source_of(const TensorInfo& tensor) {
    if (!opening.dequantize || !tensor.encoding().has_scales) {
      return checkpoint;
    }
    if (!stored) {
      stored.emplace(
          path,
          OpenOptions{.variant = opening.variant, .key = opening.key, .remote = opening.remote});
    }
    return *stored;
  }

  bool has_match_for(const std::string& pattern) const {
    return !checkpoint.select({pattern}, [](const std::string&) {}).tensors().empty();
  }

  /// Whether the file is one array with no name of its own, which is listed under the file's.
  bool is_bare_array() const {
    const std::filesystem::path file = without_secrets(path);
    const std::string ending = file.extension();
    return !opening.only && checkpoint.tensors().size() == 1 &&
           checkpoint.tensors()[0].name == file.stem().string() &&
           (ending == ".npy" || ending == ".pt" || ending == ".pth");
  }

  /// What this side has that can't be compared with `other`.
  Comparison::Side without_counterpart(const Checkpoint& other) const {
    Comparison::Side side{.path = without_secrets(path), .left_out = checkpoint.left_out()};
    for (const TensorInfo& tensor : checkpoint.tensors()) {
      if (!other.contains(tensor.name)) {
        side.unpaired.push_back(&tensor);
      }
    }
    std::erase_if(side.left_out, [&](const auto& each) {
      return opening.only && std::ranges::none_of(*opening.only, [&](const std::string& pattern) {
               return matches_pattern(each.first, pattern);
             });
    });
    return side;
  }

  std::string path;
  OpenOptions opening;
  Checkpoint checkpoint;
  std::optional<Checkpoint> stored{};
};

OpenedSide open_side(const DiffOptions& options, const DiffOptions::Side& side,
                     const WarningHandler& on_warning) {
  const OpenOptions& of_both = options.opening;
  OpenOptions opening = of_both;
  opening.key = side.key.value_or(opening.key);
  opening.variant = side.variant.value_or(opening.variant);
  opening.on_warning = on_warning;
  if (!options.only.empty()) {
    opening.only = options.only;
  }
  try {
    return {side.path, opening, Checkpoint(side.path, opening)};
  } catch (const FormatError&) {
    throw;
  } catch (const ValueError& error) {
    if (of_both.key.empty() && of_both.variant.empty()) {
      throw;
    }
    throw ValueError(fmt::format("{0}; --{1}-a and --{1}-b apply to one side alone", error.what(),
                                 of_both.key.empty() ? "variant" : "key"));
  }
}

void pair_tensors(OpenedSide& a, OpenedSide& b, Comparison& comparison) {
  const auto add_pair = [&](const TensorInfo& of_a, const TensorInfo& of_b) {
    comparison.pairs.push_back({{&of_a, &of_b}, {&a.source_of(of_a), &b.source_of(of_b)}});
  };
  for (const TensorInfo& tensor : a.checkpoint.tensors()) {
    if (b.checkpoint.contains(tensor.name)) {
      add_pair(tensor, b.checkpoint.tensor(tensor.name));
    }
  }
  auto& only_in_a = comparison.sides[0].unpaired;
  auto& only_in_b = comparison.sides[1].unpaired;
  if ((a.is_bare_array() || b.is_bare_array()) && only_in_a.size() == 1 && only_in_b.size() == 1) {
    add_pair(*only_in_a[0], *only_in_b[0]);
    only_in_a.clear();
    only_in_b.clear();
  }
}

}  // namespace

Report diff(const DiffOptions& options) {
  const std::optional<Tolerance> tolerance = tolerance_of(options);
  std::vector<std::string> warnings;  // They wait, so that a failure to start is one line.
  const auto keep_warning = [&](const std::string& text) { warnings.push_back(text); };
  OpenedSide a = open_side(options, options.sides[0], keep_warning);
  OpenedSide b = open_side(options, options.sides[1], keep_warning);
  for (const std::string& pattern : options.only) {
    if (!a.has_match_for(pattern) && !b.has_match_for(pattern)) {
      throw ValueError(fmt::format(
          "the pattern {} matches no tensor on either side; it must match a whole name, as "
          "\"*norm*\" can",
          detail::quote(pattern)));
    }
  }
  Comparison comparison{{a.without_counterpart(b.checkpoint), b.without_counterpart(a.checkpoint)},
                        tolerance};
  if (a.checkpoint.tensors().empty() && b.checkpoint.tensors().empty() &&
      !(comparison.sides[0].left_out.empty() && comparison.sides[1].left_out.empty())) {
    throw ValueError("neither side has a tensor, and what else they hold can't be compared");
  }
  std::ranges::for_each(warnings, note);

  pair_tensors(a, b, comparison);
  ProgressBar bar;
  defer_interrupts();
  compare(comparison.pairs, tolerance.value_or(Tolerance()), std::ref(bar));
  return report_on(comparison);
}

}  // namespace tonnage::cli
