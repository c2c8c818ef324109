#include "io/inflate.hpp"

#include <fmt/format.h>
#include <libdeflate.h>
#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <tonnage/interop/text.hpp>

#include "core/scratch.hpp"
#include "os/spill_file.hpp"

namespace tonnage::io {
namespace {

constexpr std::size_t inflate_step_bytes = 256 * detail::kib;

/// One pass over an entry. `archive` and `entry` must outlive the inflater.
class Inflater : detail::Immovable {
 public:
  Inflater(const Source& archive, const Deflated& entry)
      : archive_(archive), entry_(entry), next_input_(entry.stored.begin) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) {
      throw std::bad_alloc();
    }
  }
  ~Inflater() { inflateEnd(&stream_); }

  /// `offset` is not before the end of the last read.
  void read(void* dst, std::size_t bytes, std::uint64_t offset) {
    if (offset_ < offset) {
      const detail::Scratch skipped = detail::scratch(inflate_step_bytes);
      while (offset_ < offset) {
        take(skipped.get(), std::min(inflate_step_bytes, offset - offset_));
      }
    }
    for (std::size_t done = 0; done < bytes; done += inflate_step_bytes) {
      take(static_cast<std::byte*>(dst) + done, std::min(inflate_step_bytes, bytes - done));
    }
  }

  /// Inflates the rest, and checks the entry's size and its CRC.
  void finish() {
    read(nullptr, 0, entry_.size);
    if (std::byte extra{}; inflate_some(&extra, 1) != 0) {
      refuse(fmt::format("inflates beyond its declared size of {} bytes", entry_.size));
    }
    if (crc_ != entry_.crc) {
      refuse("is damaged: its CRC is wrong");
    }
  }

 private:
  void take(std::byte* dst, std::size_t bytes) {
    if (inflate_some(dst, bytes) != bytes) {
      refuse(fmt::format("inflates to less than its declared size of {} bytes", entry_.size));
    }
    crc_ = libdeflate_crc32(crc_, dst, bytes);
    offset_ += bytes;
  }

  /// Returns fewer than `bytes` only at the end of the stream.
  std::size_t inflate_some(std::byte* dst, std::size_t bytes) {
    stream_.next_out = reinterpret_cast<Bytef*>(dst);
    stream_.avail_out = static_cast<uInt>(bytes);
    for (int status = Z_OK; stream_.avail_out != 0 && status != Z_STREAM_END;) {
      if (stream_.avail_in == 0) {
        // A reader of a header needs little, so the steps start small.
        const std::size_t step = std::clamp(4 * input_.size(), 4 * detail::kib, inflate_step_bytes);
        input_ = archive_.read_text(next_input_, std::min(step, entry_.stored.end - next_input_));
        next_input_ += input_.size();
        stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
        stream_.avail_in = static_cast<uInt>(input_.size());
      }
      status = inflate(&stream_, Z_NO_FLUSH);
      if (status == Z_MEM_ERROR) {
        throw std::bad_alloc();
      }
      if (status != Z_OK && status != Z_STREAM_END) {
        refuse(
            fmt::format("is damaged: {}", stream_.msg != nullptr ? stream_.msg : "it stops short"));
      }
    }
    return bytes - stream_.avail_out;
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    archive_.check_unchanged();
    throw FormatError(
        fmt::format("{}: the entry {} {}", archive_.name(), detail::quote(entry_.name), cause));
  }

  const Source& archive_;
  const Deflated& entry_;
  z_stream stream_{};
  std::string input_;
  std::uint64_t next_input_;
  std::uint64_t offset_ = 0;
  std::uint32_t crc_ = 0;
};

/// The temporary files of the entries of one archive that were last inflated whole.
class Spills {
 public:
  using Copy = std::shared_ptr<const os::File>;

  /// Null if the entry has no temporary file.
  Copy find(const Deflated& entry) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(copies_, &entry, &Item::first);
    return found != copies_.end() ? found->second : nullptr;
  }

  Copy find_or_make(const Source& archive, const Deflated& entry) {
    const std::lock_guard lock(mutex_);
    if (Copy copy = find(entry)) {
      return copy;
    }
    if (copies_.size() == most_copies) {
      copies_.pop_front();
    }
    Inflater pass(archive, entry);
    os::File file = os::spill(entry.size, [&](std::span<std::byte> dst, std::uint64_t offset) {
      pass.read(dst.data(), dst.size(), offset);
    });
    pass.finish();
    return copies_.emplace_back(&entry, std::make_shared<os::File>(std::move(file))).second;
  }

 private:
  /// Enough for tensors that come in turn from a model's and an optimizer's flat buffers.
  static constexpr std::size_t most_copies = 4;
  using Item = std::pair<const Deflated*, Copy>;

  std::recursive_mutex mutex_;
  std::deque<Item> copies_;
};

class InflatedEntry final : public Wrapper {
 public:
  InflatedEntry(const Source& archive, Deflated entry, std::shared_ptr<Spills> spills)
      : Wrapper(borrowed(archive)), entry_(std::move(entry)), spills_(std::move(spills)) {}

  std::uint64_t size() const override { return entry_.size; }

  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    Inflater pass(inner(), entry_);
    pass.read(dst, bytes, offset);
    if (offset + bytes == size()) {
      pass.finish();
    }
  }

  SourcePtr will_need(const Demand& demand, const ReadMode& /*mode*/) const override {
    return std::make_shared<Reader>(*this, demand);
  }

 private:
  /// A job's pass, which ends with its last byte so that few inflaters are alive at a time.
  class Reader final : public Wrapper {
   public:
    Reader(const InflatedEntry& whole, const Demand& demand)
        : Wrapper(borrowed(whole)),
          whole_(whole),
          end_(demand.range.end),
          is_another_part_(whole.was_needed_.exchange(true) && demand.bytes < whole.size() / 2) {}

    Pace pace() const override { return {.is_sequential = true}; }

    void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
      const std::lock_guard lock(mutex_);
      if (const Spills::Copy copy = copy_for(offset)) {
        pass_.reset();
        copy->read(dst, bytes, offset);
        return;
      }
      if (!pass_ || offset < next_) {
        pass_.emplace(whole_.inner(), whole_.entry_);
      }
      pass_->read(dst, bytes, offset);
      next_ = offset + bytes;
      if (next_ >= end_) {
        end_pass();
      }
    }

    void finish() const override {
      const std::lock_guard lock(mutex_);
      end_pass();
    }

   private:
    /// Null if a read from `offset` inflates. A small entry is quick to inflate again.
    Spills::Copy copy_for(std::uint64_t offset) const {
      Spills& spills = *whole_.spills_;
      const bool goes_back = offset < next_;
      if (size() <= inflate_step_bytes || (!goes_back && !is_another_part_)) {
        return spills.find(whole_.entry_);
      }
      try {
        return spills.find_or_make(whole_.inner(), whole_.entry_);
      } catch (const SystemError&) {
        if (goes_back) {
          throw;
        }
        is_another_part_ = false;  // With no room for a temporary file, one more pass serves.
        return nullptr;
      }
    }

    void end_pass() const {
      if (pass_ && !whole_.is_sound_) {
        pass_->finish();
        whole_.is_sound_ = true;
      }
      pass_.reset();
    }

    const InflatedEntry& whole_;
    std::uint64_t end_;
    mutable std::mutex mutex_;
    mutable bool is_another_part_;
    mutable std::optional<Inflater> pass_;
    mutable std::uint64_t next_ = 0;  // The byte after the last that a pass has given.
  };

  Deflated entry_;
  std::shared_ptr<Spills> spills_;
  mutable std::atomic<bool> was_needed_ = false;
  mutable std::atomic<bool> is_sound_ = false;
};

}  // namespace

std::vector<SourcePtr> inflated(const Source& archive, std::vector<Deflated> entries) {
  const auto spills = std::make_shared<Spills>();
  std::vector<SourcePtr> sources;
  sources.reserve(entries.size());
  for (Deflated& entry : entries) {
    sources.push_back(std::make_shared<InflatedEntry>(archive, std::move(entry), spills));
  }
  return sources;
}

}  // namespace tonnage::io
