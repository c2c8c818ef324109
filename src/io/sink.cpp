#include "io/sink.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <tonnage/error.hpp>
#include <utility>

#include "core/scratch.hpp"
#include "io/source.hpp"

namespace tonnage::io {
namespace {

class CallbackSink final : public Sink {
 public:
  explicit CallbackSink(tonnage::Sink callback) : callback_(std::move(callback)) {}

  bool takes_any_order() const override { return false; }
  void write(std::uint64_t offset, std::string_view bytes) override {
    if (offset != end_) {
      throw StateError(
          fmt::format("{}: byte {} would be written after {} bytes", callback_.name, offset, end_));
    }
    if (!bytes.empty()) {
      callback_.write(std::as_bytes(std::span(bytes)));
    }
    end_ += bytes.size();
  }
  void finish() override {}

 private:
  tonnage::Sink callback_;
  std::uint64_t end_ = 0;
};

class WithholdingSink final : public Sink {
 public:
  WithholdingSink(Sink& sink, std::uint64_t size) : sink_(sink), size_(size) {}

  bool takes_any_order() const override { return false; }
  void write(std::uint64_t offset, std::string_view bytes) override {
    if (!bytes.empty() && offset + bytes.size() == size_) {
      last_ = bytes.back();
      bytes.remove_suffix(1);
    }
    sink_.write(offset, bytes);
  }
  void finish() override {
    sink_.write(size_ - last_.size(), last_);
    sink_.finish();
  }

 private:
  Sink& sink_;
  std::uint64_t size_;
  std::string last_;
};

}  // namespace

void Sink::fill(std::uint64_t offset, std::size_t size, const Filler& filler) {
  const std::size_t lead = offset % alignof(std::max_align_t);
  const detail::Scratch buffer = detail::scratch(lead + size);
  filler(buffer.get() + lead);
  write(offset, {reinterpret_cast<const char*>(buffer.get() + lead), size});
}

void Sink::write_all_of(const Source& source) {
  for (std::uint64_t done = 0; done < source.size(); done += detail::page_bytes) {
    const std::size_t size = std::min<std::uint64_t>(detail::page_bytes, source.size() - done);
    fill(done, size, [&](std::byte* memory) { source.read(memory, size, done); });
  }
  source.check_unchanged();
}

std::unique_ptr<Sink> callback_sink(tonnage::Sink callback) {
  return std::make_unique<CallbackSink>(std::move(callback));
}

std::unique_ptr<Sink> withholding_sink(Sink& sink, std::uint64_t size) {
  return std::make_unique<WithholdingSink>(sink, size);
}

}  // namespace tonnage::io
