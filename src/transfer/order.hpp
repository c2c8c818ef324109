// Which stream a call follows.
#pragma once

#include <tonnage/stream.hpp>

namespace tonnage::transfer {

/// The caller's stream, or else a legacy one; pageable memory alone needs none. Refuses, before
/// anything is queued, another GPU's stream, and a call that would wait for a stream in a capture.
Stream stream_for(Device dst, Device src, const Stream& stream);

inline void wait_for(const Stream& stream) {
  if (stream) {
    stream.synchronize();
  }
}

/// A call without a stream is queued on the destination's GPU, and waits here for the source's.
void wait_for_other_gpu(Device dst, Device src, const Stream& stream);

}  // namespace tonnage::transfer
