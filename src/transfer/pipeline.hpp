// Moves host data to and from a GPU at the link's speed. Worker threads carry chunks between the
// host's side and pinned slots, narrowing as they go, while the GPU carries other slots over the
// link. A tile lies in its slot in the order of the host's side, so the host only copies runs, and
// the GPU does all the permuting.
//
// Callers' streams are ignored. When a call returns or throws, no work of its own is left.
#pragma once

#include <functional>
#include <vector>

#include "transfer/context.hpp"
#include "transfer/staging.hpp"

namespace tonnage::transfer {

/// Sends a stage's chunks through slots, a range at a time. Its end waits for all of them.
class StagedUpload : detail::Immovable {
 public:
  /// Both outlive this.
  StagedUpload(const Stage& stage, const Context& context);
  ~StagedUpload() { congestion_.end_upload(); }

  void send(std::size_t first, std::size_t end);
  /// For a `task` that keeps all other threads out of the driver. They fill slots meanwhile, with
  /// chunks from `first` on, and those are sent afterwards. Returns the first chunk that wasn't.
  std::size_t send_beside(std::size_t first, const std::function<void()>& task);
  /// Waits for all that was sent.
  void finish();

 private:
  /// Returns the moves that take the chunk from there to the GPU.
  std::vector<Move> fill(std::byte* buffer, std::size_t chunk) const;

  const Stage& stage_;
  const Context& context_;
  Congestion& congestion_;
  StagedWork work_;
  /// Those of the last `send_beside`, held so that the next takes others and needn't wait.
  std::vector<Slot> in_flight_;
};

void upload(const Stage& stage, const Context& context);
void download(const Stage& stage, const Context& context);

}  // namespace tonnage::transfer
