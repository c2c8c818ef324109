#include "checkpoint/names.hpp"

#include <fmt/format.h>

#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"

namespace tonnage::checkpoint {
namespace {

using formats::has_form;

constexpr std::string_view index_suffix = ".index.json";
constexpr std::string_view variant_index_infix = ".safetensors.index.";
constexpr std::string_view json_suffix = ".json";

std::string_view without(std::string_view text, std::string_view suffix) {
  text.remove_suffix(text.ends_with(suffix) ? suffix.size() : 0);
  return text;
}

/// Only after these two stems does a dot start a variant: "qwen2.5.safetensors" has none.
Name of_single_file(std::string_view entry) {
  const std::string_view stem = without(entry, safetensors_suffix);
  for (const std::string_view base : {transformers_base, diffusers_base}) {
    const std::string_view start = base.substr(0, base.find('.') + 1);
    if (stem != entry && stem.starts_with(start) && stem != start) {
      return {std::string(base), std::string(stem.substr(start.size()))};
    }
  }
  return {std::string(entry)};
}

}  // namespace

Name Name::of(std::string_view entry) {
  if (!is_index(entry)) {
    return of_single_file(entry);
  }
  const bool has_plain_end = entry.ends_with(index_suffix);
  const std::string_view rest = without(entry, has_plain_end ? index_suffix : json_suffix);
  const std::string_view infix = has_plain_end ? ".safetensors." : variant_index_infix;
  const std::size_t at = rest.rfind(infix);
  if (at == std::string_view::npos) {
    return of_single_file(rest);
  }
  return {std::string(rest.substr(0, at + safetensors_suffix.size())),
          std::string(rest.substr(at + infix.size()))};
}

Name Name::with_variant(const std::string& wanted) const {
  if (wanted.empty() || wanted == variant) {
    return *this;
  }
  if (wanted.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    throw ValueError(
        fmt::format("the variant {} can't be part of a file's name", detail::quote(wanted)));
  }
  if (!variant.empty() || !base.ends_with(safetensors_suffix)) {
    throw ValueError(fmt::format("{} can't be the variant {}, as it is {}", detail::quote(file()),
                                 detail::quote(wanted),
                                 variant.empty() ? "no .safetensors file" : "another already"));
  }
  const std::string_view stem = without(without(base, safetensors_suffix), '.' + wanted);
  return {fmt::format("{}{}", stem, safetensors_suffix), wanted};
}

std::string Name::file() const {
  return variant.empty() ? base
                         : fmt::format("{}.{}{}", without(base, safetensors_suffix), variant,
                                       safetensors_suffix);
}

std::string Name::index() const {
  return fmt::format("{}.index{}{}.json", base, variant.empty() ? "" : ".", variant);
}

std::vector<std::string> Name::forms() const {
  if (variant.empty()) {
    return {file(), index()};
  }
  return {file(), index(), fmt::format("{}{}", file(), index_suffix),
          fmt::format("{}.{}{}", base, variant, index_suffix)};
}

std::vector<std::string> Name::shards(std::size_t count, std::size_t spare) const {
  const std::string start = fmt::format("{}{}", without(file(), safetensors_suffix),
                                        spare == 0 ? "" : fmt::format(".spare{}", spare));
  std::vector<std::string> names;
  for (std::size_t number = 1; number <= count; ++number) {
    names.push_back(fmt::format("{}-{:05}-of-{:05}{}", start, number, count, safetensors_suffix));
  }
  return names;
}

bool Name::names_shard(std::string_view entry) const {
  const std::string stem(without(file(), safetensors_suffix));
  return entry.starts_with(stem) &&
         has_form(entry.substr(stem.size()), "?(.spare+([0-9]))-+([0-9])-of-+([0-9]).safetensors");
}

bool is_index(std::string_view entry) {
  return (entry.ends_with(index_suffix) && entry != index_suffix) ||
         (entry.ends_with(json_suffix) &&
          without(entry, json_suffix).find(variant_index_infix) != std::string_view::npos);
}

// diffusers once put the variant after the numbers.
bool is_shard(std::string_view entry) {
  return entry.find("-of-") != std::string_view::npos &&
         has_form(entry, "*-+([0-9])-of-+([0-9])?(.*).safetensors");
}

}  // namespace tonnage::checkpoint
