#include <tonnage/checkpoint.hpp>

#include "core/stream_state.hpp"
#include "cpu/file.hpp"
#include "io/load_dtype.hpp"
#include "io/safetensors.hpp"
#include "transfer/transfer.hpp"

namespace tonnage {

struct Checkpoint::Body {
  explicit Body(const std::filesystem::path& path)
      : file(path), contents(io::read_safetensors(file)) {}

  cpu::File file;
  io::Contents contents;
};

Checkpoint::Checkpoint(const std::filesystem::path& path)
    : body_(std::make_shared<const Body>(path)) {}

const std::vector<TensorInfo>& Checkpoint::tensors() const& noexcept {
  return body_->contents.tensors;
}

const std::map<std::string, std::string>& Checkpoint::metadata() const& noexcept {
  return body_->contents.metadata;
}

std::map<std::string, Array> Checkpoint::load(const LoadOptions& options) const {
  io::check_load_dtype(options);
  detail::refuse_capture(options.stream, "a load from a file");
  const Device device = detail::resolve(options.device);
  std::map<std::string, Array> arrays;
  std::vector<transfer::Piece> pieces;
  for (std::size_t index = 0; index < tensors().size(); ++index) {
    const TensorInfo& tensor = tensors()[index];
    const Array& array = arrays
                             .try_emplace(tensor.name, tensor.shape,
                                          io::load_dtype(tensor, options), device, options.stream)
                             .first->second;
    pieces.push_back({array.storage().span(),
                      transfer::Source(body_->file, body_->contents.offsets[index], tensor.dtype)});
  }
  transfer::read(pieces, device, options.stream);
  return arrays;
}

std::map<std::string, Array> load(const std::filesystem::path& path, const LoadOptions& options) {
  return Checkpoint(path).load(options);
}

}  // namespace tonnage
