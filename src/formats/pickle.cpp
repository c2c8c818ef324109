#include "formats/pickle.hpp"

#include <fmt/format.h>

#include <cstring>
#include <optional>
#include <tonnage/interop/text.hpp>
#include <unordered_map>

#include "formats/common.hpp"

namespace tonnage::formats {
namespace {

/// Those of protocols 2 to 5, by pickletools' names.
enum class Opcode : std::uint8_t {
  mark = '(',
  stop = '.',
  pop = '0',
  pop_mark = '1',
  binbytes = 'B',
  short_binbytes = 'C',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binstring = 'T',
  short_binstring = 'U',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_tuple = ')',
  empty_dict = '}',
  proto = 0x80,
  newobj = 0x81,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8A,
  long4 = 0x8B,
  short_binunicode = 0x8C,
  binunicode8 = 0x8D,
  binbytes8 = 0x8E,
  empty_set = 0x8F,
  additems = 0x90,
  frozenset = 0x91,
  newobj_ex = 0x92,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
  bytearray8 = 0x96,
};

}  // namespace

/// The stack machine that a pickle is a program for.
class Pickle::Machine {
 public:
  Machine(Pickle& pickle, const Source& source) : pickle_(pickle), source_(source) {}

  PickleValue run() {
    for (auto opcode = Opcode(number(1)); opcode != Opcode::stop; opcode = Opcode(number(1))) {
      if (!push_scalar(opcode) && !change_container(opcode)) {
        keep_books(opcode);
      }
    }
    return pop();
  }

 private:
  using Values = std::vector<PickleValue>;

  static constexpr std::uint64_t latest_protocol = 5;
  static constexpr std::size_t max_global_length = 1000;
  static constexpr std::size_t max_globals = 10'000;

  // clang-format off
  bool push_scalar(Opcode opcode) {
    switch (opcode) {
      case Opcode::none: return push({});
      case Opcode::newtrue: return push({Kind::boolean, 0, 1});
      case Opcode::newfalse: return push({Kind::boolean, 0, 0});
      case Opcode::binint1: return push({Kind::integer, 0, static_cast<std::int64_t>(number(1))});
      case Opcode::binint2: return push({Kind::integer, 0, static_cast<std::int64_t>(number(2))});
      case Opcode::binint: return push_signed(4);
      case Opcode::long1: return push_signed(number(1));
      case Opcode::long4: return push_signed(number(4));
      case Opcode::binfloat: return push_bytes(Kind::other_number, 8);
      case Opcode::short_binunicode: return push_unicode(number(1));
      case Opcode::binunicode: return push_unicode(number(4));
      case Opcode::binunicode8: return push_unicode(number(8));
      case Opcode::short_binstring: return push_bytes(Kind::text, number(1));
      case Opcode::binstring: return push_bytes(Kind::text, number(4));
      case Opcode::short_binbytes: return push_bytes(Kind::bytes, number(1));
      case Opcode::binbytes: return push_bytes(Kind::bytes, number(4));
      case Opcode::binbytes8:
      case Opcode::bytearray8: return push_bytes(Kind::bytes, number(8));
      case Opcode::global: {
        const std::string module = line();
        return push_global(module, line());
      }
      case Opcode::stack_global: {
        const Values names = pop(2);
        if (names[0].kind != Kind::text || names[1].kind != Kind::text) {
          refuse("is damaged: it has a global with no name");
        }
        return push_global(pickle_.text(names[0]), pickle_.text(names[1]));
      }
      default: return false;
    }
  }

  bool change_container(Opcode opcode) {
    switch (opcode) {
      case Opcode::empty_tuple:
      case Opcode::empty_list:
      case Opcode::empty_set: return push_new(Kind::sequence, {});
      case Opcode::empty_dict: return push_new(Kind::dict, {});
      case Opcode::tuple1: return push_new(Kind::sequence, {pop(1)});
      case Opcode::tuple2: return push_new(Kind::sequence, {pop(2)});
      case Opcode::tuple3: return push_new(Kind::sequence, {pop(3)});
      case Opcode::tuple:
      case Opcode::frozenset: return push_new(Kind::sequence, {pop_to_mark()});
      case Opcode::append: return extend(Kind::sequence, pop(1));
      case Opcode::appends:
      case Opcode::additems: return extend(Kind::sequence, pop_to_mark());
      case Opcode::setitem: return extend(Kind::dict, pop(2));
      case Opcode::setitems: return extend(Kind::dict, pop_to_mark());
      case Opcode::reduce:
      case Opcode::newobj: return push_call(pop(2));
      case Opcode::newobj_ex: return push_call(pop(3));
      case Opcode::build: {
        const PickleValue state = pop();
        top_container(Kind::call).state = state;
        return true;
      }
      case Opcode::binpersid:
        return push_new(Kind::persistent, {{pickle_.persistent_ids_.emplace_back(pop())}});
      default: return false;
    }
  }

  void keep_books(Opcode opcode) {
    switch (opcode) {
      case Opcode::proto: check_protocol(number(1)); break;
      case Opcode::frame: number(8); break;
      case Opcode::mark: count_value(); marks_.push_back(stack_.size()); break;
      case Opcode::pop: pop(); break;
      case Opcode::pop_mark: pop_to_mark(); break;
      case Opcode::binput: remember(number(1)); break;
      case Opcode::long_binput: remember(number(4)); break;
      case Opcode::memoize: remember(memo_.size()); break;
      case Opcode::binget: recall(number(1)); break;
      case Opcode::long_binget: recall(number(4)); break;
      default:
        refuse(fmt::format("has the opcode {:#04x}, which protocols 2 to 5 don't write",
                           static_cast<unsigned>(opcode)));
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

  bool push(PickleValue value) {
    count_value();
    stack_.push_back(value);
    return true;
  }

  bool push_signed(std::size_t bytes) {
    if (bytes > sizeof(std::int64_t)) {
      return push_bytes(Kind::other_number, bytes);
    }
    const std::size_t unused = (64 - 8 * bytes) % 64;
    return push({Kind::integer, 0, static_cast<std::int64_t>(number(bytes) << unused) >> unused});
  }

  bool push_bytes(Kind kind, std::uint64_t bytes) {
    const auto start = static_cast<std::int64_t>(pickle_.next_);
    return push({kind, static_cast<std::uint32_t>(take(bytes).size()), start});
  }

  bool push_unicode(std::uint64_t bytes) {
    push_bytes(Kind::text, bytes);
    if (!detail::is_utf8(pickle_.text(stack_.back()), /*allows_surrogates=*/true)) {
      refuse("is damaged: it has a text that is not UTF-8");
    }
    return true;
  }

  /// An old file of PyTorch's gives a module's class as a persistent id.
  bool push_call(const Values& call) {
    const Kind callable = call[0].kind;
    if ((callable != Kind::global && callable != Kind::call && callable != Kind::persistent) ||
        call[1].kind != Kind::sequence) {
      refuse("is damaged: it has a call with no function, or no arguments");
    }
    return push_new(Kind::call, {.callable = call[0], .arguments = call[1]});
  }

  bool push_global(std::string_view module, std::string_view name) {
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
    return push({Kind::global, 0, known->second});
  }

  bool push_new(Kind kind, PickleContainer container) {
    if (pickle_.containers_.size() == max_containers * pickle_.scale_) {
      refuse(fmt::format("goes over the limit of {} containers", max_containers * pickle_.scale_));
    }
    pickle_.containers_.push_back(std::move(container));
    return push({kind, 0, static_cast<std::int64_t>(pickle_.containers_.size() - 1)});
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

  bool extend(Kind kind, const Values& values) {
    if (kind == Kind::dict && values.size() % 2 != 0) {
      refuse("is damaged: it has a key with no value");
    }
    PickleContainer& container = top_container(kind);
    Values& list = kind == Kind::dict ? container.entries : container.items;
    list.insert(list.end(), values.begin(), values.end());
    return true;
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

}  // namespace tonnage::formats
