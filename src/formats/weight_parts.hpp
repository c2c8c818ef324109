// A checkpoint's tensors, as the parts of quantised weights. It finds a part by its name, checks
// its dtype and shape, and records which tensors have been used.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "formats/listing.hpp"

namespace tonnage::formats {

/// Gives the bytes of a small tensor.
using ReadTensor = std::function<std::string(std::size_t tensor)>;

/// "a.b.weight" is the leaf "weight" after the stem "a.b.".
inline std::string stem_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }
inline std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::size_t count_in(const TensorInfo& tensor);

/// Each refusal is a FormatError that names `current`, and not the file.
class WeightParts {
 public:
  /// `listing` and `read` must outlive this object.
  WeightParts(const Listing& listing, const ReadTensor& read);

  /// The tensor that is being looked at.
  const TensorInfo* current = nullptr;

  const Listing& listing() const { return listing_; }
  std::size_t number_of(const TensorInfo& tensor) const;
  /// For each tensor, whether it only serves the quantisation.
  const std::vector<bool>& used() const { return used_; }

  /// Null if there is no such tensor.
  const TensorInfo* find(const std::string& name) const;
  const TensorInfo& need(const std::string& name) const;
  std::string read(const TensorInfo& part) const;
  /// Whether each number of a small tensor is `value`, which is -1, 0 or 1.
  bool holds_only(const TensorInfo& part, int value) const;

  void use(const TensorInfo& part) { used_[number_of(part)] = true; }
  /// Uses a tensor as a plane with `columns` cells in each row.
  detail::Plane take(const TensorInfo& part, std::size_t columns, std::size_t cell_bytes,
                     std::uint32_t cell_rows, std::uint32_t cell_columns);
  /// Uses a tensor that must have that dtype and shape, as a plane of its elements.
  detail::Plane take_matrix(const TensorInfo& part, DType dtype, const Shape& shape,
                            std::uint32_t cell_rows, std::uint32_t cell_columns);
  /// Uses a tensor that must hold `count` of float32, as one cell.
  detail::Plane take_floats(const TensorInfo& part, std::size_t count);

  [[noreturn]] void refuse(std::string_view cause) const;
  [[noreturn]] void refuse_part(const TensorInfo& part, std::string_view wanted) const;

 private:
  void check_has_one_place(const TensorInfo& part) const;

  const Listing& listing_;
  const ReadTensor& read_;
  std::unordered_map<std::string_view, const TensorInfo*> by_name_;
  std::vector<bool> used_;
};

}  // namespace tonnage::formats
