// Copies among `Elements`, in step with the streams of the libraries that own them.
#pragma once

#include <exception>
#include <utility>
#include <vector>

#include "elements.hpp"

namespace tonnage::python {

/// Readies arrays for one call, and holds other libraries' until its queued work has ended. It
/// needs no GIL.
class Participants : detail::Immovable {
 public:
  explicit Participants(const Stream& stream) : stream_(stream) {}
  ~Participants();

  const View& add(Elements& elements);

 private:
  void follow(void* handle, Device device);

  const Stream& stream_;
  std::vector<std::pair<void*, Device>> followed_;
  std::shared_ptr<std::vector<Owner>> owners_;
};

/// The arrays that one call writes. PyTorch counts the writes to a tensor, so that autograd can
/// refuse a backward pass that needs the old values. A call that is refused counts as none.
class Destinations {
 public:
  Elements add(nb::handle array);
  /// Takes in an array that the caller has borrowed.
  void note(nb::handle array);

  /// Runs `work`, which makes all its checks before it writes, and returns with the GIL held.
  template <class Work>
  void write(const Work& work) const {
    try {
      work();
    } catch (const std::exception& error) {
      if (!is_refusal(error)) {
        count_writes();
      }
      throw;
    }
    count_writes();
  }

 private:
  static bool is_refusal(const std::exception& error);
  void count_writes() const;

  /// Those that may be tensors.
  nb::list foreign_;
};

/// Takes two iterables of one length, or two arrays as one pair. `call` names the caller.
std::pair<nb::tuple, nb::tuple> both_sides(const char* call, nb::handle dsts, nb::handle srcs);

// These release the GIL.

void copy_elements(Elements dst, Elements src, const Stream& stream);

/// `kept` keeps the order of dense axes, and is row-major for others.
enum class Order { row_major, kept };

Layout layout_for(const Elements& src, Order order);

/// A new storage with the elements, laid out as `layout_for` says.
Storage converted(const Elements& src, Device device, DType dtype, Order order,
                  const Stream& stream);

/// Shares the memory if nothing has to change, and else converts.
Instance<ArrayObject> to_array(nb::handle source, nb::handle device, nb::handle dtype, Order order,
                               nb::handle stream);

}  // namespace tonnage::python
