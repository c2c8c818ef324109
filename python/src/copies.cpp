#include "copies.hpp"

#include <algorithm>
#include <deque>
#include <string_view>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/exchange.hpp>
#include <tonnage/interop/process.hpp>

#include "arguments.hpp"
#include "bindings.hpp"
#include "borrowing.hpp"

namespace tonnage::python {
namespace {

void copy_one(nb::handle dst, nb::handle src, nb::handle stream) {
  const StreamArgument order(stream);
  Destinations written;
  if (const auto spans = Borrower().borrow_pair(dst, src)) {
    written.note(dst);
    written.write([&] { unlocked([&] { copy(spans->first, spans->second, order.get()); }); });
    return;
  }
  Elements to = written.add(dst);
  Elements from = elements_of(src);
  written.write([&] { copy_elements(std::move(to), std::move(from), order.get()); });
}

/// With `AreNew`, the destinations are PyTorch's new tensors, and `stream` is its current one. So
/// autograd needn't hear of the writes, and PyTorch itself keeps the memory for the work.
template <bool AreNew>
void copy_many(nb::handle dsts, nb::handle srcs, nb::handle stream) {
  const StreamArgument order(stream);
  const auto [to, from] = both_sides("copy_many", dsts, srcs);
  Destinations written;
  Borrower borrower;
  std::deque<Elements> held;
  std::vector<std::pair<detail::OperandRef, detail::OperandRef>> copies;
  copies.reserve(to.size());
  for (std::size_t index = 0; index < to.size(); ++index) {
    if (const std::size_t later = index + 8; later < to.size()) {
      Borrower::expect(to[later]);
      Borrower::expect(from[later]);
    }
    const nb::handle dst = to[index];
    if (const auto spans = borrower.borrow_pair(dst, from[index])) {
      copies.emplace_back(spans->first, spans->second);
    } else {
      const View* const view = &held.emplace_back(elements_of(dst, Access::write)).view;
      copies.emplace_back(view, &held.emplace_back(elements_of(from[index])).view);
    }
    if (!AreNew) {
      written.note(dst);
    }
  }
  written.write([&] {
    const Unlocked scope;
    Participants call(order.get());
    for (Elements& elements : held) {
      elements.outlives_the_work = AreNew;
      call.add(elements);
    }
    detail::copy_many(copies, order.get());
  });
}

template <bool Gathers>
void move_rows(nb::handle dst, nb::handle src, nb::handle rows, nb::handle stream) {
  const StreamArgument order(stream);
  Destinations written;
  Elements to = written.add(dst);
  Elements from = elements_of(src);
  Elements indices = indices_of(rows);
  written.write([&] {
    const Unlocked scope;
    Participants call(order.get());
    Gathers ? gather(call.add(to), call.add(from), call.add(indices), order.get())
            : scatter(call.add(to), call.add(indices), call.add(from), order.get());
  });
}

Instance<ArrayObject> from_dlpack(nb::handle source) {
  Elements elements = elements_of(source, Access::share);
  if (!elements.view.layout().is_dense()) {
    throw ValueError(
        "an Array can't share elements that have gaps, repeat or run backwards; tonnage.to copies "
        "them");
  }
  return elements.array_of(storage_of(elements), elements.view.layout());
}

}  // namespace

Participants::~Participants() {
  if (owners_) {
    detail::attempt([&] { detail::keep_until_done(std::move(owners_), stream_); });
  }
  detail::release_some_finished();
}

const View& Participants::add(Elements& elements) {
  if (elements.storage()) {
    return elements.view;
  }
  const Device device = elements.locate();
  if (elements.stream) {
    follow(*elements.stream, device);
  }
  if (stream_ && device != Device::cpu() && !elements.outlives_the_work) {
    if (!owners_) {
      owners_ = std::make_shared<std::vector<Owner>>();
    }
    owners_->push_back(elements.owner);
  }
  return elements.view;
}

void Participants::follow(void* handle, Device device) {
  const bool is_legacy = handle == nullptr || handle == detail::legacy_handle;
  if ((is_legacy && !stream_ && device.is_cuda()) ||  // The call follows that one anyway.
      std::count(followed_.begin(), followed_.end(), std::pair(handle, device)) != 0) {
    return;
  }
  const detail::LentStream theirs(handle, device.is_cuda() ? device : Device::cuda());
  if (!stream_) {
    theirs.get().synchronize();
  } else if (theirs.get() != stream_ && (is_legacy || handle != stream_.handle()) &&
             !theirs.get().idle()) {
    stream_.wait(theirs.get().record());
  }
  followed_.emplace_back(handle, device);
}

Elements Destinations::add(nb::handle array) {
  Elements elements = elements_of(array, Access::write);
  if (!elements.storage()) {
    note(array);
  }
  return elements;
}

void Destinations::note(nb::handle array) {
  if (std::string_view(Py_TYPE(array.ptr())->tp_name) != "numpy.ndarray") {
    foreign_.append(array);
  }
}

bool Destinations::is_refusal(const std::exception& error) {
  if (dynamic_cast<const FormatError*>(&error) != nullptr) {  // A read finds damage as it goes.
    return false;
  }
  return dynamic_cast<const ValueError*>(&error) != nullptr ||
         dynamic_cast<const TypeError*>(&error) != nullptr ||
         dynamic_cast<const IndexError*>(&error) != nullptr ||
         dynamic_cast<const StateError*>(&error) != nullptr;
}

void Destinations::count_writes() const {
  if (!foreign_.empty()) {
    peers().count_writes(foreign_);
  }
}

std::pair<nb::tuple, nb::tuple> both_sides(const char* call, nb::handle dsts, nb::handle srcs) {
  if (is_array(dsts) && is_array(srcs)) {  // Iterating would make a copy of each row or element.
    return {nb::make_tuple(dsts), nb::make_tuple(srcs)};
  }
  std::pair<nb::tuple, nb::tuple> sides(dsts, srcs);
  if (sides.first.size() != sides.second.size()) {
    throw ValueError(std::string(call) + " has " + std::to_string(sides.first.size()) +
                     " destinations, but " + std::to_string(sides.second.size()) + " sources");
  }
  return sides;
}

void copy_elements(Elements dst, Elements src, const Stream& stream) {
  const Unlocked scope;
  Participants call(stream);
  copy(call.add(dst), call.add(src), stream);
}

Layout layout_for(const Elements& src, Order order) {
  return order == Order::kept ? src.view.layout().packed() : Layout::row_major(src.view.shape());
}

Storage converted(const Elements& src, Device device, DType dtype, Order order,
                  const Stream& stream) {
  Storage result = unlocked([&] { return Storage(src.view.size(), dtype, device, stream); });
  copy_elements({View(result, layout_for(src, order))}, src, stream);
  return result;
}

Instance<ArrayObject> to_array(nb::handle source, nb::handle device, nb::handle dtype, Order order,
                               nb::handle stream) {
  const StreamArgument ordered(stream);
  const std::optional<Device> asked = resolved_device(device);
  Elements src = elements_of(source);
  const Device from = src.locate();
  const DType to = optional_dtype(dtype).value_or(src.dtype());
  const bool keeps_layout =
      order == Order::kept ? src.view.layout().is_dense() : src.view.layout().is_row_major();
  if (asked.value_or(from) != from || to != src.dtype() || !keeps_layout) {
    return src.array_of(converted(src, asked.value_or(from), to, order, ordered.get()),
                        layout_for(src, order));
  }
  if (Instance<ArrayObject>::check_(source)) {
    return nb::borrow<Instance<ArrayObject>>(source);
  }
  const Storage shared = storage_of(src);
  if (ordered.get()) {
    unlocked([&] { detail::order(shared, ordered.get()); });
  }
  return wrap(shared, src.view.layout());
}

void bind_copies(nb::module_& module) {
  module.def("copy", copy_one, "dst"_a, "src"_a, "stream"_a = nb::none(),
             R"(Copies between any two arrays, on any devices, and converts the values.

Each is ours, or has DLPack, the buffer protocol or the CUDA array interface. Elements pair up
in row-major order, whatever the strides. Ignoring axes of length 1, one shape must come from the
other by merging neighbouring axes: (2, 3, 4) pairs with (2, 12) and (24,), but not with (4, 3, 2).
The copy follows the current stream of the library that owns each array.

Without `stream` it is complete on return. With one, a copy among pinned and GPU memory is queued,
and the arrays are kept alive until it has ended.)");
  module.def("_address_of", [](nb::handle array) {
    const std::optional<Borrowed> borrowed = Borrower().borrow(array, Access::read);
    return from_pointer(borrowed ? borrowed->span.data() : elements_of(array).view.data());
  });
  module.def("_fill_new", copy_many<true>, "dsts"_a, "srcs"_a, "stream"_a.none());
  module.def("copy_many", copy_many<false>, "dsts"_a, "srcs"_a, "stream"_a = nb::none(),
             R"(Does many copies as one, so that small ones share transfers and launches.

Each side is an iterable of arrays, or both are one array. All copies are checked before any is
done. A destination may not overlap another pair.)");
  module.def("gather", move_rows<true>, "dst"_a, "src"_a, "rows"_a, "stream"_a = nb::none(),
             R"(Does `dst[i] = src[rows[i]]` for each i, between any two arrays, as `copy` would.

`rows` is a vector of integers on any device, or an iterable of them. An index that is negative or
too large is an IndexError, before anything is written.)");
  module.def(
      "scatter",
      [](nb::handle dst, nb::handle rows, nb::handle src, nb::handle stream) {
        move_rows<false>(dst, src, rows, stream);
      },
      "dst"_a, "rows"_a, "src"_a, "stream"_a = nb::none(),
      "Does `dst[rows[i]] = src[i]`, the reverse of `gather`. Of equal indices, the last counts.");
  module.def(
      "to",
      [](nb::handle source, nb::handle device, nb::handle dtype, nb::handle stream) {
        return to_array(source, device, dtype, Order::kept, stream);
      },
      "x"_a, "device"_a = nb::none(), "dtype"_a = nb::none(), "stream"_a = nb::none(),
      R"(Any array as an Array on `device`, in `dtype`. It is ordered as `copy` is.

A dense order of the axes, such as channels_last, is kept; other layouts become row-major. The
result shares the memory if nothing has to change.)");
  module.def("from_dlpack", from_dlpack, "x"_a,
             R"(An Array over the memory of any dense array, which it keeps alive.

It takes DLPack objects and capsules, buffers, and objects with the CUDA array interface. It is
read-only unless the owner allows writes. While it lives, don't let the owner move the memory, as a
tensor's `resize_` and `share_memory_` do.)");
}

}  // namespace tonnage::python
