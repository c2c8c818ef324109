#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <tonnage/layout.hpp>
#include <utility>
#include <vector>

namespace tonnage {

/// A tensor that is made of a checkpoint's tensors, for `Checkpoint::rearrange`: one of them, a
/// view of an arrangement, or several arrangements end to end. They nest up to 64 deep.
struct Arrangement {
  static Arrangement of(std::string tensor) { return {.tensor = std::move(tensor)}; }
  /// `layout` and `offset` count the source's elements in row-major order. No stride is negative.
  static Arrangement strided(Arrangement source, Layout layout, std::size_t offset = 0) {
    Arrangement view{.layout = std::move(layout), .offset = offset};
    view.sources.push_back(std::move(source));
    return view;
  }
  /// The sources have one dtype, and one shape apart from that axis.
  static Arrangement joined(std::vector<Arrangement> sources, std::size_t axis) {
    return {.sources = std::move(sources), .axis = axis};
  }

  std::string tensor{};
  std::vector<Arrangement> sources{};
  std::optional<Layout> layout{};
  std::size_t offset = 0;
  std::optional<std::size_t> axis{};
};

}  // namespace tonnage
