#include "formats/model_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>
#include <utility>
#include <vector>

namespace tonnage::formats {
namespace {

constexpr std::string_view blanks = " \t\r\n";
/// Where early compressed-tensors declares its scheme.
constexpr std::string_view compression_key = "compression_config";

/// The position after the string that starts at `at`.
std::size_t end_of_string(std::string_view text, std::size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) {
    at += text[at] == '\\' ? 1 : 0;
  }
  return std::min(at + 1, text.size());
}

/// The position after the value that starts at `at`.
std::size_t end_of_value(std::string_view text, std::size_t at) {
  for (std::size_t depth = 0; at < text.size();) {
    const char next = text[at];
    if (depth == 0 && (next == ',' || next == '}' || blanks.find(next) != std::string_view::npos)) {
      break;
    }
    depth += next == '{' || next == '[' ? 1 : (next == '}' || next == ']') && depth != 0 ? -1 : 0;
    at = next == '"' ? end_of_string(text, at) : at + 1;
  }
  return at;
}

struct Member {
  /// 1 for a member of the config itself.
  std::size_t depth;
  std::size_t key_begin;
  std::size_t begin;
  std::size_t end;

  std::string_view key(std::string_view text) const {
    return text.substr(key_begin + 1, end_of_string(text, key_begin) - key_begin - 2);
  }
  std::string_view value(std::string_view text) const { return text.substr(begin, end - begin); }
};

/// Those with one of these keys, at any depth, in order. None lies within a scheme. With no keys,
/// they are all the members of the config itself.
std::vector<Member> find_members(std::string_view text,
                                 std::initializer_list<std::string_view> keys) {
  std::vector<Member> members;
  std::size_t depth = 0;
  for (std::size_t at = 0; (at = text.find_first_of("\"{}", at)) != std::string::npos;) {
    if (text[at] != '"') {
      depth = text[at++] == '{' ? depth + 1 : std::max<std::size_t>(depth, 1) - 1;
      continue;
    }
    const std::size_t key_begin = std::exchange(at, end_of_string(text, at));
    const std::size_t colon = text.find_first_not_of(blanks, at);
    if (depth == 0 || colon == std::string::npos || text[colon] != ':') {
      continue;
    }
    const std::string_view key = text.substr(key_begin + 1, at - key_begin - 2);
    const bool is_wanted = std::empty(keys) || std::ranges::count(keys, key) != 0;
    if (is_wanted || key == quantization_key || key == compression_key) {
      const std::size_t begin = std::min(text.find_first_not_of(blanks, colon + 1), text.size());
      at = end_of_value(text, begin);
      if (is_wanted) {
        members.push_back({depth, key_begin, begin, at});
      }
    }
  }
  return members;
}

/// In this order, an edit moves none of the members that are still to come.
std::vector<Member> last_first(const std::vector<Member>& members) {
  return {members.rbegin(), members.rend()};
}

bool has_top_member(const std::vector<Member>& members) {
  return std::ranges::count(members, 1, &Member::depth) != 0;
}

std::optional<DType> float_named(std::string_view value) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    if (value == fmt::format(R"("{}")", name(dtype))) {
      return dtype;
    }
  }
  return std::nullopt;
}

std::vector<Member> stated_dtypes(std::string_view text) {
  return find_members(text, {"dtype", "torch_dtype"});
}

/// Those of the model and of its parts. A model may have a `compression_config` of another meaning.
std::vector<Member> declared_schemes(std::string_view text) {
  std::vector<Member> members = find_members(text, {quantization_key, compression_key});
  std::erase_if(members, [&](const Member& member) {
    return member.key(text) == compression_key &&
           find_members(member.value(text),
                        {"quant_method", "config_groups", "sparsity_config", quantization_key})
               .empty();
  });
  return members;
}

void add_member(std::string& text, std::string_view key, std::string_view value) {
  if (const std::size_t brace = text.find('{'); brace != std::string::npos) {
    const bool is_empty = text.find_first_not_of(blanks, brace + 1) == text.find('}', brace);
    text.insert(brace + 1, fmt::format("\n  \"{}\": {}{}", key, value, is_empty ? "\n" : ","));
  }
}

void remove_members(std::string& text, const std::vector<Member>& members) {
  for (const Member& member : last_first(members)) {
    // It goes with the comma before it, or else with the one after it.
    const std::size_t before = text.find_last_not_of(blanks, member.key_begin - 1);
    const std::size_t after = text.find_first_not_of(blanks, member.end);
    const bool is_first = text[before] != ',';
    const std::size_t begin = is_first ? before + 1 : before;
    const std::size_t end =
        is_first && after < text.size() && text[after] == ',' ? after + 1 : member.end;
    text.erase(begin, end - begin);
  }
}

}  // namespace

bool is_config(std::string_view text) {
  std::string strict(text);
  for (const std::string_view word : {"Infinity", "NaN"}) {
    for (std::size_t at = 0; (at = strict.find(word, at)) != std::string::npos;) {
      strict.replace(at, word.size(), word.size(), '1');
    }
  }
  const std::size_t start = text.find_first_not_of(blanks);
  return start != std::string::npos && text[start] == '{' && nlohmann::json::accept(strict);
}

bool config_has(std::string_view text, std::string_view key) {
  return has_top_member(find_members(text, {key}));
}

std::vector<std::string_view> model_types_in_config(std::string_view text) {
  std::vector<Member> members = find_members(text, {"model_type"});
  std::ranges::stable_sort(members, {}, &Member::depth);
  std::vector<std::string_view> types;
  for (const Member& member : members) {
    if (const std::string_view value = member.value(text); value.size() > 2 && value[0] == '"') {
      types.push_back(value.substr(1, value.size() - 2));
    }
  }
  return types;
}

std::optional<DType> dtype_in_config(std::string_view text) {
  std::vector<Member> members = stated_dtypes(text);
  std::ranges::stable_sort(members, {}, &Member::depth);
  for (const Member& member : members) {
    if (const std::optional<DType> dtype = float_named(member.value(text))) {
      return dtype;
    }
  }
  return std::nullopt;
}

std::string_view quantization_in_config(std::string_view text) {
  std::vector<Member> members = declared_schemes(text);
  std::erase_if(members, [&](const Member& member) { return member.value(text) == "null"; });
  const auto rank = [&](const Member& member) {
    return std::pair(member.depth, member.key(text) == compression_key);
  };
  return members.empty() ? "" : std::ranges::min(members, {}, rank).value(text);
}

std::set<std::string> read_components(const io::Source& index) {
  const std::string text = index.size() > detail::mib ? "" : index.read_text(0, index.size());
  if (!is_config(text)) {
    throw FormatError(index.name() + ": a pipeline's index must be a JSON object of at most 1 MiB");
  }
  std::set<std::string> names;
  for (const Member& member : find_members(text, {})) {
    const std::string_view name = member.key(text);
    // A component is a list of its library and its class, which are null if it is absent.
    if (name.starts_with('_') || text[member.begin] != '[' ||
        text[text.find_first_not_of(blanks, member.begin + 1)] != '"') {
      continue;
    }
    if (name.empty() || name.find_first_of("./\\") != std::string::npos) {
      throw FormatError(fmt::format("{}: {} can't be the name of a component", index.name(),
                                    detail::quote(name)));
    }
    names.emplace(name);
  }
  return names;
}

std::string config_with_dtype(std::string text, DType dtype) {
  const std::string value = fmt::format(R"("{}")", name(dtype));
  const std::vector<Member> members = stated_dtypes(text);
  for (const Member& member : last_first(members)) {
    if (member.value(text) == "null" || float_named(member.value(text))) {
      text.replace(member.begin, member.end - member.begin, value);
    }
  }
  if (!has_top_member(members) && config_has(text, "model_type")) {
    add_member(text, "dtype", value);
  }
  return text;
}

std::string config_with_quantization(std::string text, std::string_view json) {
  remove_members(text, declared_schemes(text));
  if (!json.empty()) {
    add_member(text, quantization_key, json);
  }
  return text;
}

std::string config_without(std::string text, std::initializer_list<std::string_view> keys) {
  remove_members(text, find_members(text, keys));
  return text;
}

}  // namespace tonnage::formats
