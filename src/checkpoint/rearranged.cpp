// Lists tensors that are views and joins of a checkpoint's own. Each step of an arrangement is a
// joined tensor whose pieces lie in the steps before it, so a read cuts its moves down through
// them, and reads each stored range straight to its place.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <deque>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "checkpoint/open_sources.hpp"
#include "core/joined.hpp"
#include "formats/common.hpp"

namespace tonnage {
namespace checkpoint {
namespace {

using detail::Joined;
constexpr std::size_t max_depth = 64;

/// The steps of one arranged tensor. Its place keeps this alive, and with it the stored places.
class Arranger {
 public:
  explicit Arranger(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  /// The piece's strides count elements. Its corner is empty.
  Joined::Piece resolve(const Arrangement& arrangement, std::size_t depth = 0) {
    if (depth > max_depth) {
      throw ValueError(fmt::format("its arrangement is over {} deep", max_depth));
    }
    if (arrangement.layout && arrangement.sources.size() == 1) {
      return view(resolve(arrangement.sources[0], depth + 1), *arrangement.layout,
                  arrangement.offset);
    }
    if (!arrangement.layout && !arrangement.axis) {
      return stored(contents_->number_of(arrangement.tensor));
    }
    if (!arrangement.axis || arrangement.sources.empty()) {
      throw ValueError("a view has one source, and a join at least one");
    }
    std::vector<Joined::Piece> pieces;
    for (const Arrangement& source : arrangement.sources) {
      pieces.push_back(resolve(source, depth + 1));
    }
    return join(std::move(pieces), *arrangement.axis);
  }

  /// The piece as a tensor of its own, whose elements count in row-major order.
  const Joined& as_tensor(Joined::Piece piece) {
    Shape shape = piece.layout.shape();
    piece.corner = Shape(shape.size());
    return steps_.emplace_back(std::move(shape), std::vector{std::move(piece)});
  }

  /// The place of the first stored tensor, and what all of them are packed as, if they all are.
  formats::Place summary;

 private:
  Joined::Piece stored(std::size_t tensor) {
    const TensorInfo& info = contents_->tensors[tensor];
    const formats::Place& place = contents_->places[tensor];
    const detail::Side side = elements_in_file(*contents_, tensor).side;
    if (!info.encoding().is_plain) {
      throw TypeError(fmt::format("{}: tensor {} holds {}, which can be renamed but not rearranged",
                                  contents_->name, detail::quote(info.name), info.encoding().name));
    }
    if (!std::exchange(has_begun_, true)) {
      summary = {.file = place.file, .packed_as = place.packed_as};
    } else if (!summary.packed_as.empty() && summary.packed_as != place.packed_as) {
      summary.packed_as = place.packed_as.empty() ? "" : "mixed";
    }
    return {{}, side, place.layout.value_or(Layout::row_major(info.shape))};
  }

  Joined::Piece view(const Joined::Piece& source, const Layout& layout, std::size_t offset) {
    const std::size_t size = source.layout.size();
    if (layout.rank() > max_axes || !detail::element_count(layout.shape(), source.start.dtype)) {
      throw ValueError(fmt::format("a view of the shape {} is too large", layout.shape()));
    }
    if (layout.size() == 0) {
      return {{}, source.start, layout};
    }
    std::size_t last = offset;
    for (const auto& [length, stride] : layout) {
      const auto step = static_cast<std::size_t>(stride);
      if (last >= size || (length > 1 && (stride < 0 || step > (size - last) / (length - 1)))) {
        last = size;
        break;
      }
      last += (length - 1) * step;
    }
    if (last >= size) {
      throw ValueError(fmt::format("a view of the shape {} goes outside its source's {} elements",
                                   layout.shape(), size));
    }
    detail::Side start = source.layout.is_row_major() ? source.start : as_tensor(source).side();
    start.start = detail::stepped(start.start, offset, start.element_bytes());
    return {{}, start, layout};
  }

  Joined::Piece join(std::vector<Joined::Piece> pieces, std::size_t axis) {
    const Joined::Piece first = pieces[0];
    Shape shape = first.layout.shape();
    if (axis >= shape.size()) {
      throw ValueError(fmt::format("tensors of the shape {} have no axis {}", shape, axis));
    }
    shape[axis] = 0;
    for (Joined::Piece& piece : pieces) {
      Shape other = piece.layout.shape();
      const std::size_t length = axis < other.size() ? std::exchange(other[axis], shape[axis]) : 0;
      if (other != shape || piece.start.dtype != first.start.dtype) {
        throw ValueError(fmt::format("{} of the shape {} can't be joined to {} of {} on axis {}",
                                     name(piece.start.dtype), piece.layout.shape(),
                                     name(first.start.dtype), first.layout.shape(), axis));
      }
      piece.corner = Shape(shape.size());
      piece.corner[axis] = shape[axis];
      shape[axis] = detail::checked_bytes(shape[axis] + length);
    }
    if (!detail::element_count(shape, first.start.dtype)) {
      throw ValueError(fmt::format("a join of the shape {} is too large", shape));
    }
    const Layout layout = Layout::row_major(shape);
    return {{},
            layout.size() == 0 ? first.start : steps_.emplace_back(shape, std::move(pieces)).side(),
            layout};
  }

  std::shared_ptr<const Contents> contents_;
  std::deque<Joined> steps_;
  bool has_begun_ = false;
};

void add_arranged(const std::shared_ptr<const Contents>& from, const std::string& name,
                  const Arrangement& arrangement, Contents& to) {
  if (!arrangement.layout && !arrangement.axis) {
    const std::size_t tensor = from->number_of(arrangement.tensor);
    TensorInfo renamed = from->tensors[tensor];
    renamed.name = name;
    to.add(std::move(renamed), from->places[tensor]);
    return;
  }
  const auto arranger = std::make_shared<Arranger>(from);
  const Joined::Piece piece = arranger->resolve(arrangement);
  formats::Place place = arranger->summary;
  if (piece.layout.size() != 0) {
    place.joined = {arranger, &arranger->as_tensor(piece)};
  }
  to.add(formats::describe_tensor(name, Encoding::of(piece.start.dtype), piece.layout.shape()),
         place);
}

}  // namespace
}  // namespace checkpoint

Checkpoint Checkpoint::rearrange(
    const std::vector<std::pair<std::string, Arrangement>>& tensors) const {
  const auto listed = without_tensors(*contents_);
  listed->unread = "the tensors as they are stored";
  for (const auto& [name, arrangement] : tensors) {
    try {
      checkpoint::add_arranged(contents_, name, arrangement, *listed);
    } catch (const ValueError& error) {
      throw ValueError(fmt::format("can't arrange {}: {}", detail::quote(name), error.what()));
    }
  }
  listed->number_tensors();
  if (listed->numbers.size() != tensors.size()) {
    throw ValueError(contents_->name + ": two of the rearranged tensors have one name");
  }
  return Checkpoint(listed);
}

}  // namespace tonnage
