// A Residency, beneath tonnage.torch. It runs for every layer, so its calls take bare integers.
#include <tonnage/interop/residency_access.hpp>

#include "bindings.hpp"
#include "elements.hpp"
#include "file_options.hpp"
#include "remote.hpp"

namespace tonnage::python {
namespace {

using detail::ResidencyAccess;

class BoundResidency : detail::Immovable {
 public:
  /// Each weight is a tuple of a Weight's fields.
  BoundResidency(const nb::iterable& given, nb::handle device, nb::handle budget, double pin_share)
      : device_(resolved_device(device).value()) {
    std::vector<Weight> weights;
    for (const nb::handle weight : given) {
      dtypes_.push_back(to_dtype(weight[2]));
      weights.push_back({from_text(weight[0], "a weight's name"), home_of(weight[1]),
                         dtypes_.back(), is_true(weight[3]),
                         unless_none(weight[4], to_size, "a layer"), is_true(weight[5]),
                         is_true(weight[6])});
    }
    const ResidencyOptions options{device_, unless_none(budget, to_size, "budget"), pin_share};
    residency_ =
        interruptible([&] { return std::make_unique<Residency>(std::move(weights), options); });
  }
  ~BoundResidency() {
    unlocked([&] { residency_.reset(); });  // It waits for its fetches.
  }

  /// Calls `work` without the GIL. `stream` is a cudaStream_t, which the host ignores.
  template <class Work>
  auto on(std::uintptr_t stream, const Work& work) const {
    std::optional<StreamArgument> order;
    if (device_.is_cuda()) {
      order.emplace(reinterpret_cast<void*>(stream), device_);  // NOLINT(*-int-to-ptr)
    }
    return interruptible([&] { return work(*residency_, order ? order->get() : Stream()); });
  }

  /// The weight's bytes.
  Instance<ArrayObject> acquire(std::size_t weight, std::uintptr_t stream, bool watches) const {
    return wrap(on(stream, [&](Residency& residency, const Stream& order) {
      const Storage bytes = residency.acquire(weight, order).storage().view(DType::uint8);
      try {
        if (watches) {
          ResidencyAccess::watch(residency, weight, order);
        }
        return Array(bytes, {bytes.size()});
      } catch (...) {
        residency.release(weight, order);
        throw;
      }
    }));
  }

  void release(std::size_t weight, std::uintptr_t stream) const {
    on(stream,
       [&](Residency& residency, const Stream& order) { residency.release(weight, order); });
  }

  /// `dst` has `size` numbers of the weight's dtype, and `rows`, unless None, `count` indices.
  void decode(std::size_t weight, nb::handle dst, std::size_t size, std::uintptr_t stream,
              nb::handle rows, std::size_t count) const {
    const Span numbers(to_pointer(dst), size, dtypes_.at(weight), device_);
    const std::optional<Span> indices =
        rows.is_none() ? std::nullopt
                       : std::optional(Span(to_pointer(rows), count, DType::int64, device_));
    on(stream, [&](Residency& residency, const Stream& order) {
      ResidencyAccess::decode(residency, weight, numbers, indices, order);
    });
  }

  /// Decodes one index on the first axis, such as an expert.
  void decode_row(std::size_t weight, nb::handle dst, std::size_t size, std::uintptr_t stream,
                  std::int64_t row) const {
    const Span numbers(to_pointer(dst), size, dtypes_.at(weight), device_);
    on(stream, [&](Residency& residency, const Stream& order) {
      residency.read(weight, numbers, Span(&row, 1), order);
    });
  }

  void expect(const std::vector<std::size_t>& chosen, std::uintptr_t stream) const {
    on(stream, [&](Residency& residency, const Stream& order) { residency.expect(chosen, order); });
  }

  void stack(const std::vector<std::size_t>& weights, nb::handle dst, std::size_t size,
             std::uintptr_t stream) const {
    if (!weights.empty()) {
      const Span numbers(to_pointer(dst), size, dtypes_.at(weights[0]), device_);
      on(stream, [&](Residency& residency, const Stream& order) {
        ResidencyAccess::stack(residency, weights, numbers, order);
      });
    }
  }

  Residency& get() const { return *residency_; }

 private:
  static std::variant<View, Packed, Checkpoint> home_of(nb::handle home) {
    if (nb::isinstance<Checkpoint>(home)) {
      return nb::cast<Checkpoint>(home);
    }
    if (nb::isinstance<Packed>(home)) {
      return nb::cast<Packed>(home);
    }
    Elements elements = elements_of(home);
    return lasting_view_of(elements);
  }

  Device device_;
  std::vector<DType> dtypes_;
  std::unique_ptr<Residency> residency_;
};

/// A function of a Residency as a method that releases the GIL.
template <class Result, class Self, class... Arguments>
auto without_gil(Result (*call)(Self&, Arguments...)) {
  return [call](const BoundResidency& self, Arguments... arguments) {
    return unlocked([&] { return call(self.get(), arguments...); });
  };
}

}  // namespace

void bind_residency(nb::module_& module) {
  nb::class_<BoundResidency>(module, "_Residency", nb::is_final())
      .def(nb::init<const nb::iterable&, nb::handle, nb::handle, double>(), "weights"_a, "device"_a,
           "budget"_a.none(), "pin_share"_a)
      .def("acquire", &BoundResidency::acquire, "weight"_a, "stream"_a, "watches"_a)
      .def("release", &BoundResidency::release, "weight"_a, "stream"_a)
      .def("decode", &BoundResidency::decode, "weight"_a, "dst"_a, "size"_a, "stream"_a,
           "rows"_a.none(), "count"_a)
      .def("decode_row", &BoundResidency::decode_row, "weight"_a, "dst"_a, "size"_a, "stream"_a,
           "row"_a)
      .def("expect", &BoundResidency::expect, "chosen"_a, "stream"_a)
      .def("stack", &BoundResidency::stack, "weights"_a, "dst"_a, "size"_a, "stream"_a)
      .def("packed", without_gil(ResidencyAccess::packed), "weight"_a, "pins"_a)
      .def("was_written", without_gil(ResidencyAccess::was_written), "weight"_a)
      .def("discard", without_gil(ResidencyAccess::discard), "weight"_a)
      .def("usage", [](const BoundResidency& self) {
        const ResidencyUsage usage = unlocked([&] { return self.get().usage(); });
        return to_tuple(std::vector{usage.resident_bytes, usage.peak_bytes, usage.fetched_bytes,
                                    usage.pinned_bytes, usage.expert_hits, usage.expert_misses});
      });
  module.def("_cut_stack", detail::cut_stack, "stack"_a);
  module.def("_is_worth_compressing", detail::is_worth_compressing, "bytes"_a, "budget"_a,
             "least_budget"_a);
}

}  // namespace tonnage::python
