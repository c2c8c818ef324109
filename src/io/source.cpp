#include "io/source.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>

#include "core/elements.hpp"

namespace tonnage::io {
namespace {

class PartOfSource final : public Wrapper {
 public:
  PartOfSource(const Source& whole, ByteRange range) : Wrapper(borrowed(whole)), range_(range) {}

  std::uint64_t size() const override { return range_.size(); }
  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    inner().read(dst, bytes, range_.begin + offset);
  }

 private:
  ByteRange range_;
};

}  // namespace

// Strides in a source are positive, so the first and the last element bound the others.
void Demand::add(const detail::Elements& elements, std::size_t count) {
  if (count == 0) {
    return;
  }
  const ByteRange part{elements.address_of(0),
                       elements.address_of(elements.size - 1) + element_size(elements.side.dtype)};
  range = bytes == 0 ? part : range.joined(part);
  constexpr std::size_t most_samples = 32;
  while ((bytes + count) / spacing >= most_samples) {
    for (std::size_t at = 0; at < samples.size(); at += 2) {
      samples[at / 2] = samples[at];
    }
    samples.resize(detail::divide_up(samples.size(), 2));
    spacing *= 2;
  }
  for (std::size_t at = detail::round_up(bytes, spacing); at < bytes + count; at += spacing) {
    const double share = static_cast<double>(at - bytes) / static_cast<double>(count);
    samples.push_back(elements.address_of(
        static_cast<std::size_t>(share * static_cast<double>(elements.size - 1))));
  }
  bytes += count;
}

std::string Source::read_text(std::uint64_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(text.data(), bytes, offset);
  return text;
}

void Source::check_within(std::uint64_t offset, std::size_t bytes) const {
  if (offset > size() || bytes > size() - offset) {
    throw FormatError(fmt::format("{}: {} bytes should follow byte {}, but it has {} in all",
                                  name(), bytes, offset, size()));
  }
}

SourcePtr Source::will_need(const Demand& /*demand*/, const ReadMode& /*mode*/) const {
  return borrowed(*this);
}

SourcePtr expecting(const Source& source, std::span<const ByteRange> ranges) {
  if (!source.pace().is_remote || ranges.empty()) {
    return borrowed(source);
  }
  SourcePtr ahead = source.will_need({.range = {0, source.size()}}, {});
  if (ahead->pace().is_sequential) {
    return borrowed(source);
  }
  for (const ByteRange range : ranges) {
    ahead->expect({std::min(range.begin, source.size()), std::min(range.end, source.size())});
  }
  return ahead;
}

SourcePtr part_of(const Source& whole, std::uint64_t offset, std::uint64_t bytes) {
  if (offset > whole.size() || bytes > whole.size() - offset) {
    throw FormatError(
        fmt::format("{} bytes should follow, but the file has {} in all; is it complete?", bytes,
                    whole.size()));
  }
  return std::make_shared<PartOfSource>(whole, ByteRange{offset, offset + bytes});
}

}  // namespace tonnage::io
