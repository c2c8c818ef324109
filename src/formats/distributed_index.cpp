#include "formats/distributed_index.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>
#include <utility>

#include "formats/common.hpp"
#include "formats/pickle.hpp"
#include "formats/shard_index.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;

/// A shard takes about 120 bytes of the index, so this allows four million of them.
constexpr std::size_t max_distributed_index_bytes = 500'000'000;
/// An index reaches a pickle's usual limits no sooner than at this size.
constexpr std::size_t bytes_within_pickle_limits = 8'000'000;

class DistributedIndexReader {
 public:
  explicit DistributedIndexReader(const io::Source& file)
      : pickle_(1 + file.size() / bytes_within_pickle_limits),
        work_left_(detail::mib + 32 * file.size()) {
    std::string text = file.read_text(0, file.size());
    root_ = pickle_.load([&] { return std::exchange(text, {}); });
  }

  DistributedIndex read() && {
    expect_class(root_, "Metadata", "the pickle");
    if (const PickleValue version = attribute(root_, "version");
        version.kind != Kind::none && !pickle_.text(version).starts_with("1.")) {
      throw FormatError(fmt::format("the checkpoint has the version {}, and only 1 is known",
                                    quote(pickle_.text(version))));
    }
    for_each_entry("storage_data", [&](PickleValue key, PickleValue place) {
      expect_class(key, "MetadataIndex", "a key of storage_data");
      name_ = text_from(attribute(key, "fqn"));
      const PickleValue corner = attribute(key, "offset");
      places_[{name_, corner.kind == Kind::none ? Shape() : sizes_from(corner)}] = place;
    });
    for_each_entry("state_dict_metadata", [&](PickleValue key, PickleValue value) {
      name_ = text_from(key);
      if (class_of(value) == "BytesStorageMetadata") {
        index_.values.push_back({.name = std::string(name_), .chunks = {chunk_at({})}});
      } else {
        index_.values.push_back(tensor_from(value));
      }
    });
    return std::move(index_);
  }

 private:
  using Kind = PickleValue::Kind;

  [[noreturn]] void refuse(std::string_view cause) const {
    throw FormatError(fmt::format("{} {}", quote(name_), cause));
  }

  /// A pickle can refer to one long list or text many times.
  void count_work(std::size_t steps) {
    if (steps > work_left_) {
      throw FormatError("the pickle repeats itself more than any checkpoint's does");
    }
    work_left_ -= steps;
  }

  std::string_view global_of(PickleValue object) const {
    return pickle_.global(pickle_.container(object).callable);
  }

  /// The name without its module, since PyTorch has moved some of these classes.
  std::string_view class_of(PickleValue object) const {
    const std::string_view global = global_of(object);
    return global.starts_with("torch.") ? global.substr(global.rfind('.') + 1) : "";
  }

  void expect_class(PickleValue object, std::string_view name, std::string_view what) const {
    if (class_of(object) != name) {
      throw FormatError(fmt::format(
          "{} is {}, and not the {} of torch.distributed.checkpoint", what,
          global_of(object).empty() ? "a plain value" : quote(global_of(object)), name));
    }
  }

  /// None if the object has no such attribute.
  PickleValue attribute(PickleValue object, std::string_view name) {
    const PickleValue state = pickle_.container(object).state;
    count_work(pickle_.container(state).entries.size());
    return pickle_.member(state, name);
  }

  template <class Visit>
  void for_each_entry(std::string_view name, const Visit& visit) {
    const PickleValue dict = attribute(root_, name);
    if (dict.kind != Kind::dict) {
      throw FormatError(fmt::format("the pickle's {} is no dict", name));
    }
    const std::vector<PickleValue>& entries = pickle_.container(dict).entries;
    for (std::size_t at = 0; at < entries.size(); at += 2) {
      visit(entries[at], entries[at + 1]);
    }
  }

  std::string_view text_from(PickleValue value) {
    if (value.kind != Kind::text) {
      throw FormatError("the pickle has a name or a path that is no text");
    }
    count_work(value.length);
    return pickle_.text(value);
  }

  Shape sizes_from(PickleValue value) {
    Shape sizes = pickle_.sizes(value, name_);
    count_work(sizes.size());
    return sizes;
  }

  /// The properties are pickled as a tuple that starts with the dtype, or else as attributes.
  std::string dtype_from(PickleValue properties) {
    const std::vector<PickleValue>& state = pickle_.items(pickle_.container(properties).state);
    const std::string_view dtype =
        pickle_.global(state.empty() ? attribute(properties, "dtype") : state[0]);
    if (dtype.empty()) {
      refuse("has no dtype");
    }
    count_work(dtype.size());
    return std::string(dtype);
  }

  SavedValue tensor_from(PickleValue value) {
    expect_class(value, "TensorStorageMetadata", quote(name_));
    SavedValue tensor{std::string(name_), dtype_from(attribute(value, "properties")),
                      sizes_from(attribute(value, "size"))};
    std::set<std::pair<Shape, Shape>> seen;  // Several ranks may list a shard that one has written.
    for (const PickleValue each : pickle_.items(attribute(value, "chunks"))) {
      const Shape corner = sizes_from(attribute(each, "offsets"));
      const Shape shape = sizes_from(attribute(each, "sizes"));
      if (std::ranges::count(shape, 0) != 0 || !seen.emplace(corner, shape).second) {
        continue;
      }
      if (corner.size() != tensor.shape.size() || shape.size() != tensor.shape.size()) {
        refuse(fmt::format("has the shape {}, but a shard of the shape {} at {}", tensor.shape,
                           shape, corner));
      }
      tensor.chunks.emplace_back(chunk_at(corner)).shape = shape;
    }
    return tensor;
  }

  Chunk chunk_at(const Shape& corner) {
    count_work(name_.size());
    const auto found = places_.find({name_, corner});
    if (found == places_.end()) {
      refuse(corner.empty() ? "is in no file"
                            : fmt::format("has a shard at {} that is in no file", corner));
    }
    const PickleValue place = found->second;
    expect_class(place, "_StorageInfo", "a value of storage_data");
    const std::vector<PickleValue>& entries =
        pickle_.container(pickle_.container(place).state).entries;
    for (std::size_t at = 0; at < entries.size(); at += 2) {
      if (const std::string_view field = pickle_.text(entries[at]);
          field != "relative_path" && field != "offset" && field != "length" &&
          field != "transform_descriptors") {
        refuse(fmt::format("is stored with the setting {}, which is not known", quote(field)));
      }
    }
    Chunk chunk{.corner = corner,
                .file = number_of_file(text_from(attribute(place, "relative_path"))),
                .offset = attribute(place, "offset").as_size(name_),
                .bytes = attribute(place, "length").as_size(name_)};
    const PickleValue extensions = attribute(place, "transform_descriptors");
    if (extensions.kind != Kind::none && extensions.kind != Kind::sequence) {
      refuse("has extensions that are no list");
    }
    if (!pickle_.items(extensions).empty()) {
      chunk.extension = text_from(pickle_.items(extensions)[0]);
    }
    return chunk;
  }

  std::size_t number_of_file(std::string_view path) {
    const auto [known, is_new] = file_numbers_.emplace(path, index_.files.size());
    if (is_new) {
      index_.files.push_back(path_within_folder(std::string(path)));
    }
    return known->second;
  }

  Pickle pickle_;
  PickleValue root_;
  std::size_t work_left_;
  /// The value that is being read.
  std::string_view name_;
  /// By a value's name and a shard's corner.
  std::map<std::pair<std::string_view, Shape>, PickleValue> places_;
  std::map<std::string_view, std::size_t> file_numbers_;
  DistributedIndex index_;
};

}  // namespace

// The pickle's first opcode after its protocol and its frame names the module of its class.
bool starts_as_distributed_index(std::string_view start) {
  return start.starts_with('\x80') && start.find("torch.distributed.") != std::string_view::npos;
}

bool is_distributed_index(const io::Source& file) {
  return file.path().native().ends_with(distributed_index_entry) &&
         !starts_as_safetensors(first_bytes(file));
}

DistributedIndex read_distributed_index(const io::Source& file) {
  if (const std::string start = first_bytes(file); !start.starts_with('\x80')) {
    refuse_other_format(start, "the index of a distributed checkpoint");
  }
  if (file.size() > max_distributed_index_bytes) {
    throw FormatError(fmt::format("the index has {} bytes, over the limit of 500 MB", file.size()));
  }
  return DistributedIndexReader(file).read();
}

}  // namespace tonnage::formats
