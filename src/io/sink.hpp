// Where a new file's bytes go.
//
// A sink either takes its ranges in any order, from many threads at once, or takes them from first
// to last, from the one thread that runs the save. Each byte is written before `finish`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/sink.hpp>

namespace tonnage::io {

class Source;

class Sink : detail::Immovable {
 public:
  /// Writes a range's bytes to memory that is aligned as the range's offset is, up to 16 bytes.
  using Filler = std::function<void(std::byte* memory)>;

  virtual ~Sink() = default;

  virtual bool takes_any_order() const = 0;
  /// Whether readers get the bytes as they are written, and not by a commit.
  virtual bool is_seen_at_once() const { return !takes_any_order(); }
  /// Whether writing takes about as long as a copy into new memory does.
  virtual bool is_as_fast_as_memory() const { return false; }
  virtual void write(std::uint64_t offset, std::string_view bytes) = 0;
  /// Writes bytes that don't exist yet. A sink that can map the range saves their copy.
  virtual void fill(std::uint64_t offset, std::size_t size, const Filler& filler);
  /// Returns when the bytes are as safe as the sink can make them: for a file, on the disk.
  virtual void finish() = 0;

  /// Whether `lend` saves a copy, as it does for a sink that sends its bytes later.
  virtual bool borrows() const { return false; }
  /// Writes bytes that stay where they are, unchanged, until `end_loans`.
  virtual void lend(std::uint64_t offset, std::string_view bytes) { write(offset, bytes); }
  /// Returns once the sink reads no lent byte any more. If the save has failed, it doesn't throw.
  virtual void end_loans(bool /*has_failed*/) {}

  /// Writes a whole file. Throws FormatError if the source changes meanwhile.
  void write_all_of(const Source& source);
};

/// Sends the bytes, in order, to a caller's function.
std::unique_ptr<Sink> callback_sink(tonnage::Sink callback);

/// Wraps a sink whose readers see the bytes as they are written, and keeps the last of its `size`
/// bytes until `finish`. So a save that fails late, as on an overflow, never leaves a whole file.
/// `sink` must outlive the result.
std::unique_ptr<Sink> withholding_sink(Sink& sink, std::uint64_t size);

}  // namespace tonnage::io
