// Reads a Python pickle as data. It imports nothing and calls nothing: a global stays a name, and
// a call stays a record of what would have been called with what. Its time and memory are linear in
// the pickle's length, within the limits below.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <tonnage/layout.hpp>
#include <vector>

namespace tonnage::formats {

struct PickleValue {
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    other_number,  // A float, or an integer of over 64 bits.
    text,
    bytes,
    global,
    // These are containers.
    sequence,
    dict,
    call,
    persistent,  // Its one item tells the reader of the pickle what to put here.
  };

  bool is_container() const { return kind >= Kind::sequence; }
  /// Throws a FormatError that names `tensor` unless this is an integer of 0 or more.
  std::size_t as_size(std::string_view tensor) const;

  Kind kind = Kind::none;
  /// Of a text.
  std::uint32_t length = 0;
  /// An integer itself, or the place of a text, a global or a container.
  std::int64_t number = 0;
};

struct PickleContainer {
  /// Those of a sequence, or those that were appended to a call's result.
  std::vector<PickleValue> items{};
  /// Keys and values in turn, of a dict or of a call's result.
  std::vector<PickleValue> entries{};
  /// Of a call.
  PickleValue callable{};
  PickleValue arguments{};
  PickleValue state{};
};

/// Its calls throw FormatError.
class Pickle {
 public:
  using Kind = PickleValue::Kind;

  static constexpr std::size_t max_values = 8'000'000;
  static constexpr std::size_t max_containers = 2'000'000;

  /// Gives more of the input, which is nothing at its end.
  using Source = std::function<std::string()>;

  Pickle() = default;
  /// Allows `scale` times as many values, containers and bytes.
  explicit Pickle(std::size_t scale) : scale_(scale) {}

  /// Parses the next of the input's pickles.
  PickleValue load(const Source& source);

  /// The input that has been parsed.
  std::string_view parsed() const { return std::string_view(input_).substr(0, next_); }
  /// Every global that the pickles name, such as "collections.OrderedDict".
  const std::vector<std::string>& globals() const { return globals_; }
  const std::vector<PickleValue>& persistent_ids() const { return persistent_ids_; }
  std::size_t container_count() const { return containers_.size(); }

  // Each is empty for a value of another kind.
  std::string_view text(PickleValue value) const;
  std::string_view global(PickleValue value) const;
  const PickleContainer& container(PickleValue value) const;
  const std::vector<PickleValue>& items(PickleValue value) const { return container(value).items; }

  /// None if the dict has no such key.
  PickleValue member(PickleValue dict, std::string_view key) const;
  /// The one argument of a call of `function`, or else the value itself.
  PickleValue unwrapped(PickleValue value, std::string_view function) const;
  /// A tuple or a torch.Size that has a number for each axis. Errors name `tensor`.
  Shape sizes(PickleValue value, std::string_view tensor) const;

 private:
  class Machine;

  std::size_t scale_ = 1;
  std::string input_;
  std::size_t next_ = 0;
  std::size_t values_ = 0;
  std::vector<std::string> globals_;
  std::deque<PickleContainer> containers_;
  std::vector<PickleValue> persistent_ids_;
};

}  // namespace tonnage::formats
