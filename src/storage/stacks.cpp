// Cuts a packed stack of matrices, such as a layer's experts, into weights of their own.
#include <tonnage/interop/residency_access.hpp>

#include "encodings/packing.hpp"

namespace tonnage::detail {
namespace {

/// The offset in the block of a part's first plane.
std::size_t start_of_planes(const Decoding& part) { return part.weight.codes.start; }

/// The packing of each matrix, and where its block starts in the stack's.
using Matrices = std::vector<std::pair<std::size_t, Packing>>;

Matrices cut_blocks(const Packing& stack, const Encoding& encoding, const Shape& shape) {
  const Packing matrix = packing_of_blocks(encoding, shape, stack.dtype);
  Matrices matrices;
  for (std::size_t at = 0; at < stack.shape[0]; ++at) {
    matrices.emplace_back(at * matrix.bytes, matrix);
  }
  return matrices;
}

Matrices cut_parts(const Packing& stack, const Shape& shape) {
  const std::size_t size = stack.size() / stack.shape[0];
  Matrices matrices;
  std::size_t done = 0;  // The numbers so far. The parts must fill one matrix after another.
  for (std::size_t at = 0; at < stack.parts.size(); ++at) {
    const Decoding& part = stack.parts[at];
    const std::size_t number = done / size;
    if (part.dst.start / size != number || done % size + part.size() > size) {
      return {};
    }
    if (number == matrices.size()) {
      matrices.emplace_back(start_of_planes(part), Packing{shape, stack.dtype, stack.encoding});
    }
    done += part.size();
    auto& [start, matrix] = matrices.back();
    // Unsigned offsets wrap around, so placing the part before 0 moves it to the front.
    matrix.parts.push_back(
        placed(part, -start, {.start = -(number * size), .dtype = DType::uint8}));
    matrix.stored_bytes += part.weight.stored_bytes();
    matrix.bytes =
        (at + 1 < stack.parts.size() ? start_of_planes(stack.parts[at + 1]) : stack.bytes) - start;
  }
  return done % size == 0 ? matrices : Matrices();
}

}  // namespace

std::vector<Packed> cut_stack(const Packed& stack) {
  const Packing& packing = *stack.packing();
  if (packing.shape.size() != 3 || packing.turn || packing.parts.empty()) {
    return {};
  }
  const Shape shape(packing.shape.begin() + 1, packing.shape.end());
  const Encoding* const encoding = Encoding::find(packing.encoding);
  const bool is_blocks = encoding != nullptr && encoding->codec && packing.is_row_major() &&
                         packing.parts[0].weight.codec == encoding->codec &&
                         packing.bytes == packing.stored_bytes;
  std::vector<Packed> matrices;
  for (auto& [start, matrix] :
       is_blocks ? cut_blocks(packing, *encoding, shape) : cut_parts(packing, shape)) {
    const Storage bytes = stack.bytes().view(start, matrix.bytes);
    matrices.emplace_back(bytes, std::make_shared<Packing>(std::move(matrix)));
  }
  return matrices;
}

}  // namespace tonnage::detail
