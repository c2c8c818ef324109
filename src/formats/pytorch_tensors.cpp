// Finds the tensors in the object that a PyTorch file holds, and names each by its path.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/pytorch.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;
using Kind = PickleValue::Kind;
using PickleValues = std::vector<PickleValue>;

constexpr std::size_t max_pickle_depth = 200;
/// A pickle can refer to one list many times, and to a list of such lists many times again.
constexpr std::size_t max_visits = 2 * Pickle::max_values;
constexpr std::size_t max_listed_tensors = 1'000'000;
/// Ties and strides of 0 let tensors hold more than their storages: at most this many times as
/// much, and a gibibyte.
constexpr std::uint64_t max_repeats = 1024;
/// Containers that all refer to each other have more paths between them than any walk could take.
constexpr std::size_t max_cycle_repeats = 1000;
constexpr std::size_t max_left_out = 1000;

// The attributes in which a torch.nn.Module keeps its state.
constexpr std::string_view parameters_key = "_parameters";
constexpr std::string_view buffers_key = "_buffers";
constexpr std::string_view modules_key = "_modules";
constexpr std::string_view unsaved_key = "_non_persistent_buffers_set";

/// What a call of a global gives.
enum class Meaning { foreign, value, dict, tensor, first_argument, subclass, other_tensor };

Meaning meaning_of(std::string_view global) {
  using enum Meaning;
  static const std::map<std::string_view, Meaning> known{
      {"collections.OrderedDict", dict},
      {"collections.Counter", dict},
      {"builtins.set", value},
      {"builtins.complex", value},
      {"builtins.bytearray", value},
      {"builtins.bytes", value},
      {"_codecs.encode", value},
      {"torch.Size", value},
      {"torch.device", value},
      {"torch.serialization._get_layout", value},
      {"torch.per_tensor_affine", value},
      {"torch.per_channel_affine", value},
      {"torch.per_channel_affine_float_qparams", value},
      {"torch.qint8", value},
      {"torch.quint8", value},
      {"torch.Tensor", other_tensor},
      {"torch.nn.parameter.Parameter", other_tensor},
      {"torch._utils._rebuild_tensor", tensor},
      {"torch._utils._rebuild_tensor_v2", tensor},
      {"torch._utils._rebuild_tensor_v3", tensor},
      {"torch._utils._rebuild_parameter", first_argument},
      {"torch._utils._rebuild_parameter_with_state", first_argument},
      {"torch._tensor._rebuild_from_type_v2", subclass},
      {"torch._utils._rebuild_qtensor", other_tensor},
      {"torch._utils._rebuild_sparse_tensor", other_tensor},
      {"torch._utils._rebuild_nested_tensor", other_tensor},
      {"torch._utils._rebuild_meta_tensor_no_storage", other_tensor}};
  if (const auto found = known.find(global); found != known.end()) {
    return found->second;
  }
  return encoding_of_global(global) != nullptr || dtype_of_storage(global) ? value : foreign;
}

std::string_view name_of_kind(Kind kind) {
  constexpr std::array names{"None",    "a bool", "an int", "a number", "a str",  "bytes",
                             "a dtype", "a list", "a dict", "a value",  "a value"};
  return names.at(static_cast<std::size_t>(kind));
}

class TensorFinder {
 public:
  TensorFinder(const TorchFile& file, TensorsOf whose)
      : file_(file), pickle_(file.pickle), whose_(whose), marks_(pickle_.container_count()) {
    for (const TorchStorage& storage : file.storages) {
      bytes_left_ += std::min(storage.range.size(), UINT64_C(1) << 42) * max_repeats;
      bytes_left_ = std::min(bytes_left_, io::max_source_bytes);
    }
  }

  Listing find() && {
    visit(file_.root);
    // These lie where the walk doesn't go, such as in a call whose result is dropped.
    for (const std::string& global : pickle_.globals()) {
      if (meaning_of(global) == Meaning::foreign && !reported_.contains(global)) {
        leave_out_object(global);
      }
    }
    return std::move(listing_);
  }

 private:
  enum class Mark : std::uint8_t {
    unseen,
    is_open,  // The walk is within it, so a reference to it is a cycle, and says nothing new.
    has_finds,
    has_finds_and_cycle,
    has_no_tensors,  // It was walked within an object, where further objects don't count as finds.
    has_nothing,
  };

  std::string name() const { return path_.empty() ? "" : path_.substr(1); }
  std::string tensor_name() const { return path_.empty() ? as_utf8(file_.stem) : name(); }

  void count_name(std::size_t bytes) {
    name_bytes_ += bytes;
    if (name_bytes_ > max_header_bytes) {
      throw FormatError("the names in the pickle go over the limit of 100 MB");
    }
  }

  void count_visits(std::size_t count) {
    visits_ += count;
    if (visits_ > max_visits) {
      throw FormatError(
          fmt::format("the pickle repeats itself past the limit of {} values", max_visits));
    }
  }

  void leave_out(std::string what, LeftOut::Kind kind) {
    ++finds_;
    if (!is_outside_state_ || listing_.left_out.size() < max_left_out) {
      count_name(path_.size() + what.size() + sizeof(LeftOut));
      listing_.left_out.push_back(
          {name(), std::move(what), is_outside_state_ ? LeftOut::Kind::value : kind});
    }
  }

  void leave_out_tensor(std::string what) { leave_out(std::move(what), LeftOut::Kind::tensor); }

  void leave_out_object(std::string_view global) {
    reported_.emplace(global);
    if (objects_open_ == 0) {
      leave_out(fmt::format("the global {}", quote(global)), LeftOut::Kind::object);
    }
  }

  void visit(PickleValue value) {
    count_visits(1);
    const std::size_t finds = finds_;
    const std::size_t left_out = listing_.left_out.size();
    if (value.is_container()) {
      enter(value);
    } else if (value.kind == Kind::global &&
               meaning_of(pickle_.global(value)) == Meaning::foreign) {
      leave_out_object(pickle_.global(value));
    }
    // A container with no tensor in it is left out as one value.
    if (finds_ == finds && (depth_ != 0 || objects_open_ != 0)) {
      listing_.left_out.resize(left_out);
      if (left_out < max_left_out && objects_open_ == 0 && !path_.empty()) {
        listing_.left_out.push_back(
            {name().substr(0, 1000), std::string(name_of_kind(value.kind)), LeftOut::Kind::value});
      }
    }
  }

  /// Whether a walk of a container could find anything, given how its last walk ended.
  bool is_worth_entering(Mark mark) const {
    return mark == Mark::unseen ||
           (!is_outside_state_ && (mark == Mark::has_finds || mark == Mark::has_finds_and_cycle ||
                                   (mark == Mark::has_no_tensors && objects_open_ == 0)));
  }

  void enter(PickleValue value) {
    Mark& mark = marks_[static_cast<std::size_t>(value.number)];
    cycles_ += mark == Mark::is_open && !is_outside_state_ ? 1 : 0;
    if (!is_worth_entering(mark)) {
      return;
    }
    if (depth_ == max_pickle_depth) {
      leave_out_tensor(fmt::format("a value that is nested more than {} deep", max_pickle_depth));
      return;
    }
    if (mark == Mark::has_finds_and_cycle && ++cycle_repeats_ > max_cycle_repeats) {
      leave_out_tensor(
          fmt::format("a cycle that is repeated past the limit of {} times", max_cycle_repeats));
      return;
    }
    ++depth_;
    mark = Mark::is_open;
    const std::size_t finds = finds_;
    const std::size_t cycles = cycles_;
    const PickleContainer& container = pickle_.container(value);
    if (value.kind == Kind::call) {
      visit_call(container, container.callable, pickle_.items(container.arguments));
    } else if (value.kind == Kind::persistent) {
      add_storage(value);
    } else {
      visit_members(container);
    }
    if (finds_ != finds || is_outside_state_) {
      mark = cycles_ != cycles ? Mark::has_finds_and_cycle : Mark::has_finds;
    } else {
      mark = objects_open_ != 0 ? Mark::has_no_tensors : Mark::has_nothing;
    }
    --depth_;
  }

  void visit_member(PickleValue key, std::size_t position, PickleValue value) {
    const std::size_t length = path_.size();
    const std::string_view text = pickle_.text(key);
    if (length + text.size() > UINT16_MAX) {
      throw FormatError(
          fmt::format("a name in the pickle is over the limit of {} bytes", UINT16_MAX));
    }
    count_visits(text.size() / 64);
    path_ += '.';
    path_ += key.kind == Kind::text      ? std::string(text)
             : key.kind == Kind::integer ? fmt::to_string(key.number)
                                         : fmt::to_string(position);
    visit(value);
    path_.resize(length);
  }

  void visit_members(const PickleContainer& container) {
    for (std::size_t at = 0; at < container.items.size(); ++at) {
      visit_member({}, at, container.items[at]);
    }
    for (std::size_t at = 0; at < container.entries.size(); at += 2) {
      visit_member(container.entries[at], at / 2, container.entries[at + 1]);
    }
  }

  void visit_call(const PickleContainer& call, PickleValue callable,
                  const PickleValues& arguments) {
    const std::string_view global = pickle_.global(callable);
    const auto argument = [&](std::size_t at) {
      return at < arguments.size() ? arguments[at] : PickleValue();
    };
    switch (meaning_of(global)) {
      case Meaning::value:
        break;
      case Meaning::dict:
        if (!call.items.empty()) {
          throw FormatError("the pickle is damaged: it appends to a dict");
        }
        visit_pairs(argument(0));
        visit_members(call);
        break;
      case Meaning::tensor:
        add_tensor(global, arguments);
        break;
      case Meaning::first_argument:  // A tensor, two for autograd, and perhaps attributes.
        visit(argument(0));
        visit_tensor_attributes(argument(3));
        break;
      case Meaning::subclass:  // A function, the class, the function's arguments, and attributes.
        if (meaning_of(pickle_.global(argument(1))) == Meaning::foreign) {
          leave_out_object(pickle_.global(argument(1)));
        }
        if (const std::string_view rebuild = pickle_.global(argument(0));
            meaning_of(rebuild) != Meaning::subclass) {
          visit_call(call, argument(0), pickle_.items(argument(2)));
          visit_tensor_attributes(argument(3));
          break;
        }
        [[fallthrough]];
      case Meaning::other_tensor:
        leave_out_tensor(fmt::format("a tensor of the kind that {} makes", quote(global)));
        break;
      case Meaning::foreign:
        leave_out_object(callable.kind == Kind::global ? global : "that another call gives");
        ++objects_open_;
        if (const std::optional<PickleValue> attributes = attributes_of_module(call)) {
          visit_module(*attributes);
        } else {
          visit_members(call);
          visit(call.state);
          visit(call.arguments);
        }
        --objects_open_;
    }
  }

  /// Nothing unless the object is a torch.nn.Module. Its attributes are its state, or the first
  /// part of that, or as with torch.fx the first argument of the call.
  std::optional<PickleValue> attributes_of_module(const PickleContainer& call) {
    const auto first_of = [&](PickleValue value) {
      return pickle_.items(value).empty() ? PickleValue() : pickle_.items(value)[0];
    };
    for (const PickleValue each : {call.state, first_of(call.state), first_of(call.arguments)}) {
      count_visits(pickle_.container(each).entries.size() / 16);
      const auto has = [&](std::string_view key) {
        return pickle_.member(each, key).is_container();
      };
      if (has(parameters_key) && has(buffers_key) && has(modules_key)) {
        return each;
      }
    }
    return std::nullopt;
  }

  /// Lists what `state_dict` would, in its order.
  void visit_module(PickleValue attributes) {
    ++modules_open_;
    visit(pickle_.member(attributes, parameters_key));
    visit_buffers(pickle_.member(attributes, buffers_key), pickle_.member(attributes, unsaved_key));
    visit(pickle_.member(attributes, modules_key));
    const PickleValues& entries = pickle_.container(attributes).entries;
    for (std::size_t at = 0; at < entries.size(); at += 2) {
      if (const std::string_view key = pickle_.text(entries[at]);
          key != parameters_key && key != buffers_key && key != modules_key && key != unsaved_key) {
        outside_state([&] { visit_member(entries[at], at / 2, entries[at + 1]); });
      }
    }
    --modules_open_;
  }

  void visit_buffers(PickleValue buffers, PickleValue unsaved_names) {
    std::set<std::string_view> unsaved;
    for (const PickleValue name : pickle_.items(pickle_.unwrapped(unsaved_names, "builtins.set"))) {
      count_visits(1 + pickle_.text(name).size() / 64);
      unsaved.insert(pickle_.text(name));
    }
    if (unsaved.empty()) {
      visit(buffers);
      return;
    }
    const PickleValues& entries = pickle_.container(buffers).entries;
    for (std::size_t at = 0; at < entries.size(); at += 2) {
      const auto visit_buffer = [&] { visit_member(entries[at], at / 2, entries[at + 1]); };
      unsaved.contains(pickle_.text(entries[at])) ? outside_state(visit_buffer) : visit_buffer();
    }
  }

  void visit_tensor_attributes(PickleValue attributes) {
    const auto visit_all = [&] { visit_members(pickle_.container(attributes)); };
    modules_open_ != 0 ? outside_state(visit_all) : visit_all();
  }

  /// Walks a part of a module that its state dict omits, to name the tensors that are left out.
  template <class Walk>
  void outside_state(const Walk& walk) {
    const bool was_outside = std::exchange(is_outside_state_, whose_ == TensorsOf::a_checkpoint);
    walk();
    is_outside_state_ = was_outside;
  }

  /// Python 2 gave an OrderedDict its pairs in a list, and a Counter gets a dict.
  void visit_pairs(PickleValue pairs) {
    if (pairs.kind == Kind::dict) {
      visit(pairs);
      return;
    }
    const PickleValues& items = pickle_.items(pairs);
    for (std::size_t at = 0; at < items.size(); ++at) {
      const PickleValues& pair = pickle_.items(items[at]);
      pair.size() == 2 ? visit_member(pair[0], at, pair[1]) : visit_member({}, at, items[at]);
    }
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw FormatError(fmt::format("tensor {} {}", quote(tensor_name()), cause));
  }

  /// The part of a storage that a persistent id stands for.
  struct Stored {
    std::size_t number;
    DType dtype;
    io::ByteRange range;
  };

  std::optional<Stored> storage_from(PickleValue value) const {
    const PickleValues& id =
        pickle_.items(value.kind == Kind::persistent ? pickle_.items(value)[0] : PickleValue());
    if (id.empty() || pickle_.text(id[0]) != "storage") {
      return std::nullopt;
    }
    const std::size_t number = file_.storage_numbers.find(pickle_.text(id[2]))->second;
    Stored stored{number, dtype_of_storage(pickle_.global(id[1])).value(),
                  file_.storages[number].range};
    // An old file may give a view of the storage: a key, an offset and a size.
    if (const PickleValues& view = pickle_.items(id.back()); view.size() == 3) {
      const std::size_t element = element_size(stored.dtype);
      const std::size_t first = view[1].as_size(tensor_name());
      const std::size_t count = view[2].as_size(tensor_name());
      if (first + count > stored.range.size() / element) {
        refuse("lies outside its storage");
      }
      stored.range.begin += first * element;
      stored.range.end = stored.range.begin + count * element;
    }
    return stored;
  }

  void add_storage(PickleValue value) {
    if (const std::optional<Stored> stored = storage_from(value)) {
      add(*stored, Encoding::of(stored->dtype), 0,
          {stored->range.size() / element_size(stored->dtype)}, {1});
    }
  }

  /// The first version ends after the strides. The others go on with `requires_grad` and hooks.
  bool has_fitting_arguments(std::string_view function, const PickleValues& arguments,
                             std::size_t flags) const {
    if (function.ends_with("tensor")) {
      return arguments.size() == 4;
    }
    if (arguments.size() < flags || arguments.size() > flags + 1) {
      return false;
    }
    const PickleValue hooks = arguments[5];
    return arguments[4].kind == Kind::boolean &&
           (hooks.kind != Kind::call || pickle_.container(hooks).callable.kind == Kind::global);
  }

  // The arguments are a storage, an offset, a shape, strides, two for autograd, in version 3 a
  // dtype, and perhaps flags.
  void add_tensor(std::string_view function, const PickleValues& arguments) {
    const std::size_t flags = function.ends_with("v3") ? 7 : 6;
    const std::optional<Stored> stored =
        arguments.size() >= (flags == 7 ? 7 : 4) ? storage_from(arguments[0]) : std::nullopt;
    if (!stored) {
      refuse("has no storage");
    }
    if (!has_fitting_arguments(function, arguments, flags)) {
      refuse(fmt::format("is damaged: its arguments don't fit {}", function));
    }
    const Encoding* const encoding = flags == 7 ? encoding_of_global(pickle_.global(arguments[6]))
                                                : &Encoding::of(stored->dtype);
    const auto is_set = [](PickleValue flag) {
      return flag.kind == Kind::boolean && flag.number != 0;
    };
    if (encoding == nullptr) {
      reported_.emplace(pickle_.global(arguments[6]));
      leave_out_tensor("a tensor of the dtype " + quote(pickle_.global(arguments[6])));
    } else if (arguments.size() > flags &&
               std::ranges::any_of(pickle_.container(arguments[flags]).entries, is_set)) {
      leave_out_tensor("a conjugated or negated view");
    } else if (pickle_.items(arguments[2]).size() > max_axes) {
      leave_out_tensor(fmt::format("a tensor of more than {} axes", max_axes));
    } else {
      const std::string tensor = tensor_name();
      add(*stored, *encoding, arguments[1].as_size(tensor), pickle_.sizes(arguments[2], tensor),
          pickle_.sizes(arguments[3], tensor));
    }
  }

  /// Nothing unless the view lies within its storage.
  std::optional<Place> place_of(const Stored& stored, std::size_t element, std::size_t offset,
                                const Shape& shape, const Shape& strides) const {
    if (shape.size() != strides.size()) {
      refuse(fmt::format("has the shape {}, but the strides {}", shape, strides));
    }
    Place place{.offset = stored.range.begin,
                .big_endian = file_.is_big_endian,
                .file = file_.storages[stored.number].source,
                .storage = stored.number};
    if (std::ranges::count(shape, 0) != 0) {
      return place;
    }
    const std::size_t size = stored.range.size() / element;
    std::size_t last = offset;
    Layout layout;
    for (std::size_t axis = 0; axis < shape.size() && last < size; ++axis) {
      const std::size_t stride = shape[axis] > 1 ? strides[axis] : 0;
      last += stride == 0 || shape[axis] - 1 <= size / stride ? (shape[axis] - 1) * stride : size;
      layout.push_back({shape[axis], static_cast<std::ptrdiff_t>(stride)});
    }
    if (last >= size) {
      return std::nullopt;
    }
    place.offset += offset * element;
    place.layout = std::move(layout);
    return place;
  }

  void add(const Stored& stored, const Encoding& encoding, std::size_t offset, const Shape& shape,
           const Shape& strides) {
    const std::size_t element = element_size(encoding.dtype);
    std::optional<Place> place = place_of(stored, element, offset, shape, strides);
    if (!place) {
      const std::string cause = fmt::format(
          "lies outside its storage: it has the shape {}, the strides {} and the offset {}, but "
          "the storage has {} elements",
          shape, strides, offset, stored.range.size() / element);
      if (whose_ == TensorsOf::the_object) {
        refuse(cause);
      }
      leave_out_tensor(std::string(damaged_tensor) + cause);
      return;
    }
    Shape numbers = shape;  // PyTorch counts the elements that hold them.
    if (!shape.empty()) {
      numbers.back() *= encoding.block_numbers;
    }
    if (is_outside_state_) {
      leave_out_tensor("a tensor outside its module's state dict");
    } else if (shape.empty() && encoding.block_numbers != 1) {
      leave_out_tensor(fmt::format("a tensor of packed {} with no axes", encoding.name));
    } else if (!detail::element_count(numbers, encoding.dtype)) {
      leave_out_tensor("a tensor whose shape overflows the limit of 2^63 - 1 bytes");
    } else {
      list(describe_tensor(tensor_name(), encoding, numbers), std::move(*place));
    }
  }

  void list(TensorInfo tensor, Place place) {
    const std::size_t bytes = whose_ == TensorsOf::a_checkpoint ? tensor.nbytes : 0;
    if (bytes > bytes_left_) {
      leave_out_tensor(fmt::format(
          "a view that makes the tensors repeat their storages past the limit of {} times",
          max_repeats));
      return;
    }
    if (place.layout && place.layout->is_row_major()) {
      place.layout.reset();
    }
    if (listing_.tensors.size() == max_listed_tensors) {
      throw FormatError(fmt::format("the pickle repeats itself past the limit of {} tensors",
                                    max_listed_tensors));
    }
    bytes_left_ -= bytes;
    count_name(tensor.name.size() + tensor.shape.size() * sizeof(Axis));
    ++finds_;
    listing_.tensors.push_back(std::move(tensor));
    listing_.places.push_back(std::move(place));
  }

  const TorchFile& file_;
  const Pickle& pickle_;
  TensorsOf whose_;
  // transformers asks a safetensors file which library wrote it, so a conversion must say.
  Listing listing_{.metadata = {{"format", "pt"}}, .sources = file_.sources};
  std::vector<Mark> marks_;  // For each container.
  std::string path_;         // Each of its parts starts with a dot.
  std::set<std::string, std::less<>> reported_;
  std::size_t finds_ = 0;   // Tensors, and objects that are left out.
  std::size_t cycles_ = 0;  // References that lead back to an open container.
  std::size_t cycle_repeats_ = 0;
  std::size_t objects_open_ = 0;
  std::size_t modules_open_ = 0;
  bool is_outside_state_ = false;
  std::size_t depth_ = 0;
  std::size_t visits_ = 0;
  std::size_t name_bytes_ = 0;
  std::uint64_t bytes_left_ = 1024 * detail::mib;
};

}  // namespace

const Encoding* encoding_of_global(std::string_view global) {
  static const std::map<std::string_view, std::string_view> carried{
      {"float4_e2m1fn_x2", "F4"},
      {"float8_e8m0fnu", "F8_E8M0"},
      {"float8_e4m3fnuz", "F8_E4M3FNUZ"},
      {"float8_e5m2fnuz", "F8_E5M2FNUZ"}};
  constexpr std::string_view module = "torch.";
  if (!global.starts_with(module)) {
    return nullptr;
  }
  global.remove_prefix(module.size());
  const Encoding* const plain = Encoding::find(global);
  return carried.contains(global)              ? Encoding::find(carried.at(global))
         : plain != nullptr && plain->is_plain ? plain
                                               : nullptr;
}

Listing list_tensors(const TorchFile& file, TensorsOf whose) {
  return TensorFinder(file, whose).find();
}

}  // namespace tonnage::formats
