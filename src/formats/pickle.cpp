#include "formats/pickle.hpp"

#include <fmt/format.h>

#include <cstring>
#include <optional>
#include <tonnage/interop/text.hpp>
#include <unordered_map>

#include "formats/common.hpp"

namespace tonnage::formats {

/// The stack machine that a pickle is a program for.
class Pickle::Machine {
 public:
  Machine(Pickle& pickle, const Source& source) : pickle_(pickle), source_(source) {}

  PickleValue run() {
    constexpr char stop = '.';
    for (auto opcode = number(1); opcode != stop; opcode = number(1)) {
      perform(opcode);
    }
    return pop();
  }

 private:
  using Values = std::vector<PickleValue>;

  static constexpr std::uint64_t latest_protocol = 5;
  static constexpr std::size_t max_global_length = 1000;
  static constexpr std::size_t max_globals = 10'000;

  /// The opcodes of protocols 2 to 5, each with its name in pickletools.
  // clang-format off
  void perform(std::uint64_t opcode) {
    switch (opcode) {
      case 'N':  push({}); break;                                           // NONE
      case 0x88: push({Kind::boolean, 0, 1}); break;                        // NEWTRUE
      case 0x89: push({Kind::boolean, 0, 0}); break;                        // NEWFALSE
      case 'K':  push_unsigned(1); break;                                   // BININT1
      case 'M':  push_unsigned(2); break;                                   // BININT2
      case 'J':  push_signed(4); break;                                     // BININT
      case 0x8A: push_signed(number(1)); break;                             // LONG1
      case 0x8B: push_signed(number(4)); break;                             // LONG4
      case 'G':  push_bytes(Kind::other_number, 8); break;                  // BINFLOAT
      case 0x8C: push_unicode(number(1)); break;                            // SHORT_BINUNICODE
      case 'X':  push_unicode(number(4)); break;                            // BINUNICODE
      case 0x8D: push_unicode(number(8)); break;                            // BINUNICODE8
      case 'U':  push_bytes(Kind::text, number(1)); break;                  // SHORT_BINSTRING
      case 'T':  push_bytes(Kind::text, number(4)); break;                  // BINSTRING
      case 'C':  push_bytes(Kind::bytes, number(1)); break;                 // SHORT_BINBYTES
      case 'B':  push_bytes(Kind::bytes, number(4)); break;                 // BINBYTES
      case 0x8E:                                                            // BINBYTES8
      case 0x96: push_bytes(Kind::bytes, number(8)); break;                 // BYTEARRAY8
      case 'c':  push_global_of_lines(); break;                             // GLOBAL
      case 0x93: push_global_of_texts(pop(2)); break;                       // STACK_GLOBAL

      case ')':                                                             // EMPTY_TUPLE
      case ']':                                                             // EMPTY_LIST
      case 0x8F: push_new(Kind::sequence, {}); break;                       // EMPTY_SET
      case '}':  push_new(Kind::dict, {}); break;                           // EMPTY_DICT
      case 0x85: push_new(Kind::sequence, {pop(1)}); break;                 // TUPLE1
      case 0x86: push_new(Kind::sequence, {pop(2)}); break;                 // TUPLE2
      case 0x87: push_new(Kind::sequence, {pop(3)}); break;                 // TUPLE3
      case 't':                                                             // TUPLE
      case 0x91: push_new(Kind::sequence, {pop_to_mark()}); break;          // FROZENSET
      case 'a':  extend(Kind::sequence, pop(1)); break;                     // APPEND
      case 'e':                                                             // APPENDS
      case 0x90: extend(Kind::sequence, pop_to_mark()); break;              // ADDITEMS
      case 's':  extend(Kind::dict, pop(2)); break;                         // SETITEM
      case 'u':  extend(Kind::dict, pop_to_mark()); break;                  // SETITEMS
      case 'R':                                                             // REDUCE
      case 0x81: push_call(pop(2)); break;                                  // NEWOBJ
      case 0x92: push_call(pop(3)); break;                                  // NEWOBJ_EX
      case 'b':  set_state(pop()); break;                                   // BUILD
      case 'Q':  push_persistent(pop()); break;                             // BINPERSID

      case 0x80: check_protocol(number(1)); break;                          // PROTO
      case 0x95: number(8); break;                                          // FRAME
      case '(':  count_value(); marks_.push_back(stack_.size()); break;     // MARK
      case '0':  pop(); break;                                              // POP
      case '1':  pop_to_mark(); break;                                      // POP_MARK
      case 'q':  remember(number(1)); break;                                // BINPUT
      case 'r':  remember(number(4)); break;                                // LONG_BINPUT
      case 0x94: remember(memo_.size()); break;                             // MEMOIZE
      case 'h':  recall(number(1)); break;                                  // BINGET
      case 'j':  recall(number(4)); break;                                  // LONG_BINGET
      default:
        refuse(fmt::format("has the opcode {:#04x}, which protocols 2 to 5 don't write", opcode));
    }
  }
  // clang-format on

  [[noreturn]] void refuse(std::string_view cause) const {
    throw FormatError(fmt::format("the pickle {}, at its byte {}", cause, pickle_.next_));
  }

  void check_protocol(std::uint64_t protocol) const {
    if (protocol > latest_protocol) {
      refuse(fmt::format("has the unknown protocol {}", protocol));
    }
  }

  std::string_view take(std::uint64_t bytes) {
    if (bytes > max_header_bytes * pickle_.scale_ - pickle_.next_) {
      refuse(fmt::format("goes over the limit of {} MB", 100 * pickle_.scale_));
    }
    while (pickle_.input_.size() - pickle_.next_ < bytes) {
      const std::string more = source_();
      if (more.empty()) {
        throw FormatError("the pickle stops short; is the download complete?");
      }
      pickle_.input_ += more;
    }
    return std::string_view(pickle_.input_)
        .substr(std::exchange(pickle_.next_, pickle_.next_ + bytes), bytes);
  }

  std::uint64_t number(std::size_t bytes) {
    std::uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }

  std::string line() {
    std::string text;
    for (char next = 0; text.size() <= max_global_length && (next = take(1)[0]) != '\n';) {
      text += next;
    }
    return text;
  }

  void count_value() {
    if (++pickle_.values_ > max_values * pickle_.scale_) {
      refuse(fmt::format("goes over the limit of {} values", max_values * pickle_.scale_));
    }
  }

  void push(PickleValue value) {
    count_value();
    stack_.push_back(value);
  }

  void push_unsigned(std::size_t bytes) {
    push({Kind::integer, 0, static_cast<std::int64_t>(number(bytes))});
  }

  void push_signed(std::size_t bytes) {
    if (bytes > sizeof(std::int64_t)) {
      push_bytes(Kind::other_number, bytes);
      return;
    }
    const std::size_t unused = (64 - 8 * bytes) % 64;
    push({Kind::integer, 0, static_cast<std::int64_t>(number(bytes) << unused) >> unused});
  }

  void push_bytes(Kind kind, std::uint64_t bytes) {
    const auto start = static_cast<std::int64_t>(pickle_.next_);
    push({kind, static_cast<std::uint32_t>(take(bytes).size()), start});
  }

  void push_unicode(std::uint64_t bytes) {
    push_bytes(Kind::text, bytes);
    if (!detail::is_utf8(pickle_.text(stack_.back()), /*allows_surrogates=*/true)) {
      refuse("is damaged: it has a text that is not UTF-8");
    }
  }

  void push_persistent(PickleValue id) {
    push_new(Kind::persistent, {{pickle_.persistent_ids_.emplace_back(id)}});
  }

  /// An old file of PyTorch's gives a module's class as a persistent id.
  void push_call(const Values& call) {
    const Kind callable = call[0].kind;
    if ((callable != Kind::global && callable != Kind::call && callable != Kind::persistent) ||
        call[1].kind != Kind::sequence) {
      refuse("is damaged: it has a call with no function, or no arguments");
    }
    push_new(Kind::call, {.callable = call[0], .arguments = call[1]});
  }

  void push_global_of_lines() {
    const std::string module = line();
    push_global(module, line());
  }

  void push_global_of_texts(const Values& names) {
    if (names[0].kind != Kind::text || names[1].kind != Kind::text) {
      refuse("is damaged: it has a global with no name");
    }
    push_global(pickle_.text(names[0]), pickle_.text(names[1]));
  }

  void push_global(std::string_view module, std::string_view name) {
    if (module.size() > max_global_length || name.size() > max_global_length) {
      refuse(fmt::format("names a global over the limit of {} characters", max_global_length));
    }
    const auto [known, is_new] = global_numbers_.emplace(
        fmt::format("{}.{}", module == "__builtin__" ? "builtins" : module, name),
        pickle_.globals_.size());
    if (is_new && pickle_.globals_.size() == max_globals) {
      refuse(fmt::format("goes over the limit of {} globals", max_globals));
    }
    if (is_new) {
      pickle_.globals_.push_back(known->first);
    }
    push({Kind::global, 0, known->second});
  }

  void push_new(Kind kind, PickleContainer container) {
    if (pickle_.containers_.size() == max_containers * pickle_.scale_) {
      refuse(fmt::format("goes over the limit of {} containers", max_containers * pickle_.scale_));
    }
    pickle_.containers_.push_back(std::move(container));
    push({kind, 0, static_cast<std::int64_t>(pickle_.containers_.size() - 1)});
  }

  void require_values(std::size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) {
      refuse("is damaged: it takes a value that it hasn't made");
    }
  }

  Values pop(std::size_t count) {
    require_values(count);
    Values values(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  PickleValue pop() { return pop(1)[0]; }

  Values pop_to_mark() {
    if (marks_.empty()) {
      refuse("is damaged: it lacks a mark");
    }
    Values values = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return values;
  }

  /// A call may give any kind of container.
  PickleContainer& top_container(Kind kind) {
    require_values(1);
    if (stack_.back().kind != kind && stack_.back().kind != Kind::call) {
      refuse("is damaged: it adds to a value that can't take that");
    }
    return pickle_.containers_[static_cast<std::size_t>(stack_.back().number)];
  }

  void set_state(PickleValue state) { top_container(Kind::call).state = state; }

  void extend(Kind kind, const Values& values) {
    if (kind == Kind::dict && values.size() % 2 != 0) {
      refuse("is damaged: it has a key with no value");
    }
    PickleContainer& container = top_container(kind);
    Values& list = kind == Kind::dict ? container.entries : container.items;
    list.insert(list.end(), values.begin(), values.end());
  }

  // Python numbers them in order, so none is larger than the count of values.
  void remember(std::uint64_t number) {
    require_values(1);
    if (number > pickle_.values_ + UINT8_MAX || number > max_values * pickle_.scale_) {
      refuse("is damaged: its memo has a number out of order");
    }
    memo_.resize(std::max(memo_.size(), number + 1));
    memo_[number] = stack_.back();
  }

  void recall(std::uint64_t number) {
    if (number >= memo_.size() || !memo_[number]) {
      refuse("is damaged: it recalls a value that it hasn't made");
    }
    push(*memo_[number]);
  }

  Pickle& pickle_;
  const Source& source_;
  Values stack_;
  std::vector<std::size_t> marks_;
  std::deque<std::optional<PickleValue>> memo_;
  std::unordered_map<std::string, std::int64_t> global_numbers_;
};

std::size_t PickleValue::as_size(std::string_view tensor) const {
  if (kind != Kind::integer || number < 0) {
    throw FormatError(
        fmt::format("tensor {} has a length, a stride or an offset that is no whole number",
                    detail::quote(tensor)));
  }
  return static_cast<std::size_t>(number);
}

PickleValue Pickle::load(const Source& source) { return Machine(*this, source).run(); }

std::string_view Pickle::text(PickleValue value) const {
  return value.kind == Kind::text
             ? std::string_view(input_).substr(static_cast<std::size_t>(value.number), value.length)
             : std::string_view();
}

std::string_view Pickle::global(PickleValue value) const {
  return value.kind == Kind::global ? globals_[static_cast<std::size_t>(value.number)]
                                    : std::string_view();
}

const PickleContainer& Pickle::container(PickleValue value) const {
  static const PickleContainer none;
  return value.is_container() ? containers_[static_cast<std::size_t>(value.number)] : none;
}

PickleValue Pickle::member(PickleValue dict, std::string_view key) const {
  const std::vector<PickleValue>& entries = container(dict).entries;
  PickleValue found;
  for (std::size_t at = 0; at < entries.size(); at += 2) {
    found = text(entries[at]) == key ? entries[at + 1] : found;
  }
  return found;
}

PickleValue Pickle::unwrapped(PickleValue value, std::string_view function) const {
  const PickleContainer& call = container(value);
  const std::vector<PickleValue>& arguments = items(call.arguments);
  return global(call.callable) == function && arguments.size() == 1 ? arguments[0] : value;
}

Shape Pickle::sizes(PickleValue value, std::string_view tensor) const {
  value = unwrapped(value, "torch.Size");
  if (value.kind != Kind::sequence || items(value).size() > max_axes) {
    throw FormatError(fmt::format("tensor {} has no shape, strides or offsets of up to {} axes",
                                  detail::quote(tensor), max_axes));
  }
  Shape sizes;
  for (const PickleValue item : items(value)) {
    sizes.push_back(item.as_size(tensor));
  }
  return sizes;
}

}  // namespace tonnage::formats
