#include "formats/weight_parts.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

namespace tonnage::formats {

using detail::Plane;

std::size_t count_in(const TensorInfo& tensor) {
  return tensor.nbytes / element_size(tensor.dtype);
}

WeightParts::WeightParts(const Listing& listing, const ReadTensor& read)
    : listing_(listing), read_(read), used_(listing.tensors.size()) {
  for (const TensorInfo& tensor : listing.tensors) {
    by_name_.emplace(tensor.name, &tensor);
  }
}

std::size_t WeightParts::number_of(const TensorInfo& tensor) const {
  return static_cast<std::size_t>(&tensor - listing_.tensors.data());
}

const TensorInfo* WeightParts::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? found->second : nullptr;
}

const TensorInfo& WeightParts::need(const std::string& name) const {
  if (find(name) == nullptr) {
    refuse(fmt::format("is quantised, but {} is missing; is the whole checkpoint here?",
                       detail::quote(name)));
  }
  return *find(name);
}

std::string WeightParts::read(const TensorInfo& part) const {
  check_has_one_place(part);
  return read_(number_of(part));
}

bool WeightParts::holds_only(const TensorInfo& part, int value) const {
  using namespace std::string_view_literals;
  static const std::map<DType, std::string_view> ones{{DType::float32, "\0\0\x80\x3F"sv},
                                                      {DType::float16, "\0\x3C"sv},
                                                      {DType::bfloat16, "\x80\x3F"sv}};
  const Place& place = listing_.places[number_of(part)];
  if (part.nbytes > 64 * detail::mib || !place.is_as_in_memory() ||
      (value == 1 && !ones.contains(part.dtype))) {
    return false;
  }
  const std::string_view number = value == 1 ? ones.at(part.dtype) : value == 0 ? "\0"sv : "\xFF"sv;
  const std::string bytes = read(part);
  for (std::size_t at = 0; at < bytes.size(); at += number.size()) {
    if (bytes.compare(at, number.size(), number) != 0) {
      return false;
    }
  }
  return true;
}

void WeightParts::check_has_one_place(const TensorInfo& part) const {
  const Place& place = listing_.places[number_of(part)];
  if (place.joined || place.is_skipped) {
    throw FormatError(fmt::format(
        "tensor {} belongs to a quantised weight, but {}", detail::quote(part.name),
        place.joined ? "lies in several shards; convert the checkpoint, and dequantize the result"
                     : "wasn't selected; give dequantize where the checkpoint is opened"));
  }
}

Plane WeightParts::take(const TensorInfo& part, std::size_t columns, std::size_t cell_bytes,
                        std::uint32_t cell_rows, std::uint32_t cell_columns) {
  const Place& place = listing_.places[number_of(part)];
  check_has_one_place(part);
  if (!place.is_as_in_memory()) {
    refuse_part(part, "row-major and little-endian");
  }
  use(part);
  return {.start = place.offset,
          .row_stride = columns * cell_bytes,
          .column_stride = cell_bytes,
          .file = static_cast<std::uint32_t>(place.file + 1),
          .cell_bytes = static_cast<std::uint32_t>(cell_bytes),
          .cell_rows = cell_rows,
          .cell_columns = cell_columns};
}

Plane WeightParts::take_matrix(const TensorInfo& part, DType dtype, const Shape& shape,
                               std::uint32_t cell_rows, std::uint32_t cell_columns) {
  if (part.dtype != dtype || part.shape != shape) {
    refuse_part(part, fmt::format("{} of the shape {}", name(dtype), shape));
  }
  return take(part, shape.back(), element_size(dtype), cell_rows, cell_columns);
}

Plane WeightParts::take_floats(const TensorInfo& part, std::size_t count) {
  if (part.dtype != DType::float32 || count_in(part) != count) {
    refuse_part(part, fmt::format("{} of float32", detail::count_of(count, "number")));
  }
  return take(part, 1, part.nbytes, Plane::all, Plane::all);
}

void WeightParts::refuse(std::string_view cause) const {
  throw FormatError(fmt::format("tensor {} {}", detail::quote(current->name), cause));
}

void WeightParts::refuse_part(const TensorInfo& part, std::string_view wanted) const {
  refuse(fmt::format("needs {} to be {}, but that is {} of the shape {}", detail::quote(part.name),
                     wanted, part.encoding().name, part.shape));
}

}  // namespace tonnage::formats
