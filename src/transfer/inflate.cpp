#include "transfer/inflate.hpp"

#include <fmt/format.h>
#include <libdeflate.h>
#include <zlib.h>

#include <algorithm>
#include <mutex>
#include <tonnage/interop/text.hpp>

#include "core/scratch.hpp"
#include "os/spill_file.hpp"

namespace tonnage::transfer {
namespace {

constexpr std::size_t inflate_step_bytes = 256 * detail::kib;

class InflatingSource final : public ByteSource {
 public:
  InflatingSource(const os::File& file, std::span<const Deflated> entries)
      : ByteSource(false), file_(file), entries_(entries) {}

  bool is_sequential() const override { return true; }

  void read(std::byte* dst, std::size_t bytes, std::uint64_t offset) const override {
    if (offset < first_inflated_offset || bytes == 0) {
      file_.read(dst, bytes, offset);
      return;
    }
    const std::lock_guard lock(mutex_);
    const Deflated& entry = *std::ranges::upper_bound(
        entries_, offset, {}, [](const Deflated& each) { return each.range.end; });
    if (!pass_ || &pass_->entry() != &entry) {
      end_pass();
      pass_.emplace(file_, entry);
    } else if (!spilled_ && offset < pass_->offset()) {
      spill(entry);
    }
    spilled_ ? spilled_->read(dst, bytes, offset - entry.range.begin)
             : pass_->read(dst, bytes, offset);
  }

  void finish() const override {
    const std::lock_guard lock(mutex_);
    end_pass();
  }

 private:
  void end_pass() const {
    if (pass_) {
      pass_->finish();
    }
    pass_.reset();
    spilled_.reset();
  }

  /// A reader that goes back, as one of a Fortran-order array does, would inflate it over and over.
  void spill(const Deflated& entry) const {
    os::SpillFile copy;
    const detail::Scratch buffer = detail::scratch(inflate_step_bytes);
    for (pass_.emplace(file_, entry); pass_->offset() < entry.range.end;) {
      const std::size_t bytes = std::min(inflate_step_bytes, entry.range.end - pass_->offset());
      pass_->read(buffer.get(), bytes, pass_->offset());
      copy.append(buffer.get(), bytes);
    }
    spilled_ = std::move(copy).finish();
  }

  const os::File& file_;
  std::span<const Deflated> entries_;
  mutable std::mutex mutex_;
  mutable std::optional<Inflater> pass_;
  mutable std::optional<os::File> spilled_;  // All of that pass's entry.
};

}  // namespace

void Inflater::End::operator()(z_stream_s* stream) const {
  inflateEnd(stream);
  delete stream;
}

Inflater::Inflater(const os::File& file, const Deflated& entry)
    : file_(file),
      entry_(entry),
      stream_(new z_stream{}),
      next_input_(entry.stored.begin),
      offset_(entry.range.begin) {
  if (inflateInit2(stream_.get(), -MAX_WBITS) != Z_OK) {
    throw std::bad_alloc();
  }
}

void Inflater::read(std::byte* dst, std::size_t bytes, std::uint64_t offset) {
  if (offset_ < offset) {
    const detail::Scratch skipped = detail::scratch(inflate_step_bytes);
    while (offset_ < offset) {
      take(skipped.get(), std::min(inflate_step_bytes, offset - offset_));
    }
  }
  for (std::size_t done = 0; done < bytes; done += inflate_step_bytes) {
    take(dst + done, std::min(inflate_step_bytes, bytes - done));
  }
}

void Inflater::finish() {
  read(nullptr, 0, entry_.range.end);
  if (std::byte extra{}; inflate_some(&extra, 1) != 0) {
    refuse(fmt::format("inflates beyond its declared size of {} bytes", entry_.range.size()));
  }
  if (crc_ != entry_.crc) {
    refuse("is damaged: its CRC is wrong");
  }
}

void Inflater::take(std::byte* dst, std::size_t bytes) {
  if (inflate_some(dst, bytes) != bytes) {
    refuse(fmt::format("inflates to less than its declared size of {} bytes", entry_.range.size()));
  }
  crc_ = libdeflate_crc32(crc_, dst, bytes);
  offset_ += bytes;
}

std::size_t Inflater::inflate_some(std::byte* dst, std::size_t bytes) {
  z_stream& stream = *stream_;
  stream.next_out = reinterpret_cast<Bytef*>(dst);
  stream.avail_out = static_cast<uInt>(bytes);
  for (int status = Z_OK; stream.avail_out != 0 && status != Z_STREAM_END;) {
    if (stream.avail_in == 0) {
      // A reader of a header needs little, so the steps start small.
      const std::size_t step = std::clamp(4 * input_.size(), 4 * detail::kib, inflate_step_bytes);
      input_ = file_.read_text(next_input_, std::min(step, entry_.stored.end - next_input_));
      next_input_ += input_.size();
      stream.next_in = reinterpret_cast<Bytef*>(input_.data());
      stream.avail_in = static_cast<uInt>(input_.size());
    }
    status = inflate(&stream, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) {
      throw std::bad_alloc();
    }
    if (status != Z_OK && status != Z_STREAM_END) {
      refuse(fmt::format("is damaged: {}", stream.msg != nullptr ? stream.msg : "it stops short"));
    }
  }
  return bytes - stream.avail_out;
}

void Inflater::refuse(std::string_view cause) const {
  file_.check_unchanged();
  throw FormatError(
      fmt::format("{}: the entry {} {}", file_.name(), detail::quote(entry_.name), cause));
}

std::unique_ptr<ByteSource> inflating_source(const os::File& file,
                                             std::span<const Deflated> entries) {
  return std::make_unique<InflatingSource>(file, entries);
}

}  // namespace tonnage::transfer
