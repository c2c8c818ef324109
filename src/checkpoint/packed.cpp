#include "checkpoint/packed.hpp"

#include <algorithm>
#include <iterator>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/residency_access.hpp>

#include "checkpoint/open_sources.hpp"
#include "core/joined.hpp"
#include "formats/common.hpp"
#include "transfer/decode_plan.hpp"

namespace tonnage {
namespace checkpoint {
namespace {

using detail::Move;
using detail::MoveAxis;
using detail::Packing;

/// With fewer numbers in a matrix, its planes' padding would outweigh them.
constexpr std::size_t least_matrix = 256;

/// The moves from the stored tensors to the positions of `src`'s numbers in row-major order.
/// They come in `runs` equal groups, and none reaches from one group's positions into the next's.
std::vector<Move> moves_to_positions(const detail::Elements& src, std::size_t runs = 1) {
  const detail::Elements dst({.dtype = DType::uint8}, Encoding::of(DType::uint8),
                             Layout::row_major(src.layout.shape()), true);
  std::vector<Move> whole;
  for (std::size_t first = 0, size = src.size / runs; first < src.size; first += size) {
    pair_up(dst.range(first, size), src.range(first, size), {}, whole);
  }
  if (src.side.joined == nullptr) {
    return whole;
  }
  std::vector<Move> moves;
  for (const Move& move : whole) {
    src.side.joined->cut(move, moves);
  }
  return moves;
}

/// The move of the bytes that hold a move's numbers, if those are whole blocks of that encoding.
std::optional<Move> move_of_blocks(const Move& move, const Encoding& encoding) {
  const detail::Quantised& weight = *move.src.quantised;
  bool is_whole =
      weight.codec == encoding.codec && weight.second_scales.cell_bytes == 0 && move.has_runs();
  const auto bytes_of = [&](std::size_t numbers) {
    is_whole = is_whole && numbers % encoding.block_numbers == 0;
    return numbers / encoding.block_numbers * encoding.block_elements;
  };
  const auto stride_of = [&](std::ptrdiff_t numbers) {
    return static_cast<std::ptrdiff_t>(bytes_of(static_cast<std::size_t>(numbers)));
  };
  Move bytes{{.start = bytes_of(move.dst.start), .dtype = DType::uint8},
             {.start = weight.codes.start + bytes_of(move.src.start / element_size(move.src.dtype)),
              .file = weight.codes.file,
              .dtype = DType::uint8}};
  for (const MoveAxis& axis : std::span(move.axes.begin(), move.axes.size() - 1)) {
    bytes.axes.push_back({axis.length, stride_of(axis.dst_stride),
                          stride_of(axis.src_stride / move.src.element_bytes())});
  }
  bytes.axes.push_back({bytes_of(move.axes.back().length), 1, 1});
  bytes.normalise();
  return is_whole ? std::optional(bytes) : std::nullopt;
}

/// Blocks hold their own scales, so they can be put in the weight's order as they are read. The
/// weight is then one part, however its rows were permuted or joined.
std::optional<Packing> pack_as_blocks(std::span<const Move> moves, const Shape& shape,
                                      DType dtype) {
  const auto all = Encoding::all();
  const auto encoding =
      std::ranges::find(all, std::optional(moves[0].src.quantised->codec), &Encoding::codec);
  if (encoding == all.end() || shape.empty() || shape.back() % encoding->block_numbers != 0) {
    return std::nullopt;
  }
  Packing packing = detail::packing_of_blocks(*encoding, shape, dtype);
  for (const Move& move : moves) {
    const std::optional<Move> bytes = move_of_blocks(move, *encoding);
    if (!bytes) {
      return std::nullopt;
    }
    packing.reads.push_back(*bytes);
  }
  return packing;
}

/// Gives each box the planes that it needs, one box after another.
void pack_boxes(std::span<const Move> moves, Packing& packing) {
  std::vector<Move> boxes;
  for (const Move& move : moves) {
    cut_into_boxes(move, boxes);
  }
  for (const Move& box : boxes) {
    detail::Decoding& part = packing.parts.emplace_back(box);
    std::ranges::move(transfer::stage_planes(part, detail::pointer_to(packing.bytes), packing.bytes,
                                             transfer::PlaneOrder::as_stored),
                      std::back_inserter(packing.reads));
    packing.bytes += transfer::staged_bytes(part);
    packing.stored_bytes += part.weight.stored_bytes();
  }
}

}  // namespace

std::shared_ptr<const Packing> pack(const Contents& contents, std::size_t tensor, DType dtype) {
  const formats::Place& place = contents.places[tensor];
  const Shape& shape = contents.tensors[tensor].shape;
  if (place.packed_as.empty() || contents.tensors[tensor].nbytes == 0) {
    return nullptr;
  }
  detail::Elements src = elements_in_file(contents, tensor);
  Packing packing{shape, dtype, place.packed_as};
  // A weight that is stored as one long row would be turned in as many boxes as it has columns.
  if (place.quantised && place.quantised->rows == 1 && place.layout &&
      !place.layout->is_row_major()) {
    packing.turn = place.layout;
    src = {src.side, *src.encoding, Layout::row_major({src.size}), false};
  }
  const std::vector<Move> moves = moves_to_positions(src);
  if (auto blocks = packing.turn ? std::nullopt : pack_as_blocks(moves, shape, dtype)) {
    return std::make_shared<Packing>(std::move(*blocks));
  }
  // Each matrix of a stack gets planes of its own, side by side, so that an expert can move alone.
  const bool is_stack = !packing.turn && shape.size() == 3 && shape[1] * shape[2] >= least_matrix;
  pack_boxes(is_stack ? moves_to_positions(src, shape[0]) : moves, packing);
  return std::make_shared<Packing>(std::move(packing));
}

}  // namespace checkpoint

Checkpoint detail::list_packed(const Checkpoint& checkpoint, std::optional<DType> dtype,
                               const std::vector<std::string>& keep) {
  const Checkpoint decoded = checkpoint.dequantized();
  const auto& contents = CheckpointAccess::contents_of(decoded);
  const std::vector<DType> dtypes = decoded.loaded_dtypes(dtype, keep);
  const auto listed = without_tensors(*contents);
  listed->whole = contents->whole ? contents->whole : contents;
  for (std::size_t at = 0; at < dtypes.size(); ++at) {
    TensorInfo tensor = contents->tensors[at];
    if (auto packing = pack(*contents, at, dtypes[at])) {
      tensor = formats::describe_tensor(tensor.name, Encoding::of(DType::uint8), {packing->bytes});
      tensor.packing = std::move(packing);
    }
    listed->add(std::move(tensor), contents->places[at]);
  }
  listed->number_tensors();
  return CheckpointAccess::checkpoint_of(listed);
}

std::map<std::string, std::variant<Array, Packed>> Checkpoint::load_packed(
    const LoadOptions& options) const {
  const Checkpoint listed = detail::list_packed(*this, options.dtype, options.keep);
  std::map<std::string, std::variant<Array, Packed>> loaded;
  for (const auto& [name, array] : listed.load(options)) {
    const auto& packing = listed.tensor(name).packing;
    packing ? loaded.emplace(name, Packed(array.storage(), packing)) : loaded.emplace(name, array);
  }
  return loaded;
}

}  // namespace tonnage
