// Copies among `Elements`, in step with the streams of the libraries that own them.
#pragma once

#include <utility>
#include <vector>

#include "elements.hpp"

namespace tonnage::python {

/// Readies arrays for one call, and holds other libraries' until its queued work has ended. It
/// needs no GIL.
class Participants {
 public:
  explicit Participants(const Stream& stream) : stream_(stream) {}
  Participants(const Participants&) = delete;
  Participants& operator=(const Participants&) = delete;
  ~Participants();

  const detail::Strided& add(Elements& elements);

 private:
  void follow(void* handle, Device device);

  const Stream& stream_;
  std::vector<std::pair<void*, Device>> followed_;
  std::shared_ptr<std::vector<Owner>> owners_;
};

// These release the GIL.

/// Each pair is a destination and its source.
void copy_elements(std::span<std::pair<Elements, Elements>> pairs, const Stream& stream);
void copy_elements(Elements dst, Elements src, const Stream& stream);

/// `kept` keeps the order of dense axes, and is row-major for others.
enum class Order { row_major, kept };

detail::Axes axes_for(const Elements& src, Order order);

/// A new storage with the elements, laid out as `axes_for` says.
Storage converted(const Elements& src, Device device, DType dtype, Order order,
                  const Stream& stream);

/// Shares the memory if nothing has to change, and else converts.
Instance<ArrayObject> to_array(nb::handle source, nb::handle device, nb::handle dtype, Order order,
                               nb::handle stream);

}  // namespace tonnage::python
