#include "checkpoint/left_out.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/text.hpp>
#include <unordered_map>

#include "checkpoint/patterns.hpp"
#include "formats/pytorch.hpp"

namespace tonnage::checkpoint {
namespace {

using detail::quote;
using formats::LeftOut;

/// False if the name doesn't lie under `key`. The key's own value keeps its name.
bool strip_key(std::string& name, const std::string& key) {
  const bool is_under = name.starts_with(key + '.');
  name.erase(0, is_under ? key.size() + 1 : 0);
  return is_under || name == key;
}

std::string described(const LeftOut& each) {
  return each.name.empty() ? each.what : fmt::format("{} ({})", quote(each.name), each.what);
}

bool is_asked_for(const LeftOut& each, const OpenOptions& options) {
  return !options.only || match(std::span(&each, 1), *options.only)[0];
}

/// Whether the options ask for something that can't be listed.
bool is_missed(const LeftOut& each, const OpenOptions& options) {
  if (options.skip_objects) {
    return false;
  }
  return each.kind == LeftOut::Kind::object ||
         (each.kind == LeftOut::Kind::tensor && is_asked_for(each, options));
}

}  // namespace

void keep_subtree(Contents& contents, const std::string& key) {
  if (key.empty()) {
    return;
  }
  std::vector<TensorInfo> tensors = std::exchange(contents.tensors, {});
  const std::vector<formats::Place> places = std::exchange(contents.places, {});
  contents.bytes = 0;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    if (strip_key(tensors[at].name, key)) {
      contents.add(tensors[at], places[at]);
    }
  }
  if (contents.tensors.empty()) {
    throw ValueError(
        fmt::format("{}: no tensor lies under the key {}{}", contents.name, quote(key),
                    tensors.empty() ? "" : "; one is named " + quote(tensors[0].name)));
  }
  for (LeftOut& each : std::exchange(contents.left_out, {})) {
    if (strip_key(each.name, key)) {
      contents.left_out.push_back(std::move(each));
    }
  }
  contents.unread = "all that lies outside the key";
}

void leave_out_bad_names(Contents& contents, const OpenOptions& options) {
  if (!options.only || options.dequantize) {  // Decoding reads scales that aren't selected.
    return;
  }
  const std::vector<TensorInfo> tensors = std::exchange(contents.tensors, {});
  const std::vector<formats::Place> places = std::exchange(contents.places, {});
  contents.bytes = 0;
  const std::vector<bool> selected = match(tensors, *options.only).tensors;
  std::unordered_map<std::string_view, std::size_t> counts;
  for (const TensorInfo& tensor : tensors) {
    ++counts[tensor.name];
  }
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const std::string& name = tensors[at].name;
    if (selected[at] || (counts[name] == 1 && detail::is_utf8(name))) {
      contents.add(tensors[at], places[at]);
    } else {
      contents.left_out.push_back({name,
                                   counts[name] == 1 ? "a tensor whose name is not UTF-8"
                                                     : "one of several tensors of that name",
                                   LeftOut::Kind::tensor});
    }
  }
}

void judge_left_out(Contents& contents, const OpenOptions& options) {
  for (const LeftOut& each : contents.left_out) {
    if (each.kind == LeftOut::Kind::tensor && each.what.starts_with(formats::damaged_tensor) &&
        (options.dequantize || is_asked_for(each, options))) {
      throw FormatError(fmt::format("{}: {} is {}", contents.name,
                                    each.name.empty() ? "its tensor" : "tensor " + quote(each.name),
                                    each.what));
    }
  }
  std::vector<LeftOut> told = contents.left_out;
  std::ranges::stable_sort(told, std::greater(), &LeftOut::kind);
  if (told.empty()) {
    return;
  }
  const auto missed = std::ranges::find_if(told, [&](const LeftOut& each) {
    return is_missed(each, options) ||
           (contents.tensors.empty() && each.kind >= LeftOut::Kind::tensor);
  });
  if (missed != told.end()) {
    const bool is_object = missed->kind == LeftOut::Kind::object;
    throw FormatError(fmt::format(
        "{}: the pickle holds {}, which {}{}", contents.name, described(*missed),
        is_object ? "only running its code could rebuild" : "can't be read as an array",
        contents.tensors.empty()
            ? fmt::format(", and no {}tensor", is_object ? "" : "other ")
            : fmt::format(
                  "; to take the {}, open it with key{} or skip_objects, or use `tonnage convert`",
                  is_object ? "tensors alone" : "other tensors", is_object ? "" : ", only")));
  }
  if (contents.unread.empty()) {
    contents.unread = "what it holds besides tensors";
  }
  std::vector<std::string> listed;
  for (const LeftOut& each : told) {
    if (options.skip_objects || (each.kind != LeftOut::Kind::value && !options.only)) {
      listed.push_back(described(each));
    }
  }
  if (!listed.empty()) {
    contents.location.warnings.push_back(contents.name + ": left out " +
                                         detail::some_of(listed, 5));
  }
}

}  // namespace tonnage::checkpoint
