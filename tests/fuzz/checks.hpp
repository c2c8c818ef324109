// What must hold of any file, whatever its format.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tonnage/checkpoint.hpp>

namespace tonnage::fuzz {

/// Aborts unless it holds, so that libFuzzer keeps the input.
void require(bool holds, std::string_view property);

/// Writes within a temporary folder that this process made, and removes when it exits.
std::filesystem::path write_input(const std::string& name, std::string_view contents);

/// The same bytes on every call, with no short period.
std::string noise(std::size_t size);

std::string safetensors_file(std::string_view header, std::string_view data);

/// The message is one short line of UTF-8 that starts with the name of an input.
void check_refusal(const Error& error);

/// Nothing if the file is refused with a FormatError. Any other exception escapes.
std::optional<Checkpoint> try_to_open(const std::filesystem::path& path);

/// Row-major, little-endian bytes, by the tensor's name.
using Data = std::map<std::string, std::string>;

/// The checkpoint gives exactly this data: whole, sliced, converted, and after a save. `input`
/// chooses the slices, the dtypes and the kind of save.
void check_checkpoint(const Checkpoint& checkpoint, const Data& data, std::string_view input);

}  // namespace tonnage::fuzz
