// Any array that a call is given, ours or another library's, in one form.
#pragma once

#include <optional>
#include <tonnage/copy.hpp>

#include "objects.hpp"

namespace tonnage::python {

struct Elements {
  DType dtype() const { return view.dtype(); }
  /// Ours have one: a view of all of them, which holds them in place.
  const std::optional<Storage>& storage() const { return view.storage(); }
  /// With the shape of its numbers, if it has an encoding.
  Operand operand() const;
  /// An Array of `memory`, which holds these elements or a copy of them. It keeps their encoding.
  Instance<ArrayObject> array_of(const Storage& memory, Layout layout) const;
  /// Asks the driver whether another library's host memory is pinned. Call it once the call's
  /// other arguments have been read, which start CUDA if the call needs it.
  Device locate();

  View view;
  /// The shape of the numbers, if the view's encoding isn't plain.
  Shape numbers{};
  /// Another library's: what keeps them alive, and the stream on which they are ready.
  Owner owner{};
  std::optional<void*> stream{};
  bool is_located = false;
  /// Set where their library orders their reuse behind the call's stream itself.
  bool outlives_the_work = false;
};

enum class Access { read, write, share };

Elements elements_of(const Storage& storage);
Elements elements_of(const ArrayObject& array);
/// Throws TypeError unless the object is an array or a DLPack capsule.
Elements elements_of(nb::handle object, Access access = Access::read);
/// An iterable of numbers becomes elements as `from_iterable` makes them.
Elements elements_or_numbers(nb::handle object, std::optional<DType> dtype);

bool is_array(nb::handle object);
/// Whether it has no length.
bool is_scalar(nb::handle object);

/// The indices of rows: an array, or an iterable of integers.
Elements indices_of(nb::handle rows);

/// A storage of the elements' extent, which keeps them alive and follows their library's stream.
Storage storage_of(Elements& elements);
/// The elements in such a storage.
View lasting_view_of(Elements& elements);

}  // namespace tonnage::python
