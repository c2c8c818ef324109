#include "fuzz/checks.hpp"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

namespace tonnage::fuzz {
namespace {

namespace fs = std::filesystem;
using Random = std::minstd_rand;

class Scratch {
 public:
  Scratch() {
    std::string name = fs::temp_directory_path() / "tonnage-fuzz-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) {
      throw SystemError(name, errno);
    }
    inputs = fs::path(name) / "inputs";
    outputs = fs::path(name) / "outputs";
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(inputs.parent_path(), ignored);
  }

  fs::path inputs;
  fs::path outputs;
};

const Scratch& scratch() {
  static const Scratch folders;
  return folders;
}

std::string_view bytes_of(const Storage& storage) {
  return {static_cast<const char*>(storage.data()), storage.nbytes()};
}

std::size_t product(std::span<const std::size_t> lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), std::size_t{1}, std::multiplies{});
}

/// NaN payloads aside.
bool have_equal_values(const Storage& a, const Storage& b) {
  if (bytes_of(a) == bytes_of(b)) {
    return true;
  }
  const Storage wide_a = a.to(DType::complex128);
  const Storage wide_b = b.to(DType::complex128);
  const auto* parts = static_cast<const double*>(wide_a.data());
  return std::equal(parts, parts + 2 * a.size(), static_cast<const double*>(wide_b.data()),
                    [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

std::string sliced(const TensorInfo& tensor, std::string_view whole, const Slice& slice) {
  const std::size_t step =
      product(std::span(tensor.shape).subspan(slice.axis + 1)) * element_size(tensor.dtype);
  std::string part;
  for (std::size_t row = 0; row < whole.size(); row += tensor.shape[slice.axis] * step) {
    part += whole.substr(row + slice.begin * step, (slice.end - slice.begin) * step);
  }
  return part;
}

void check_read(const Checkpoint& checkpoint, const TensorInfo& tensor, std::string bytes,
                Random& random) {
  std::optional<Slice> slice;
  if (!tensor.shape.empty() && random() % 4 != 0) {
    const std::size_t axis = random() % tensor.shape.size();
    std::uniform_int_distribution<std::size_t> index(0, tensor.shape[axis]);
    const auto [begin, end] = std::minmax({index(random), index(random)});
    slice = {axis, begin, end};
    bytes = sliced(tensor, bytes, *slice);
  }
  const Storage stored(bytes.size() / element_size(tensor.dtype), tensor.dtype);
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(stored.data()));
  const DType other =
      !tensor.encoding().is_plain ? tensor.dtype : all_dtypes.at(random() % all_dtypes.size());
  for (const DType dtype : {tensor.dtype, other}) {
    const Storage got(stored.size(), dtype);
    checkpoint.read({{tensor.name, got, slice}});
    require(
        dtype == tensor.dtype ? bytes_of(got) == bytes : have_equal_values(got, stored.to(dtype)),
        "a read gives the elements asked for");
  }
}

void check_array(const Array& array, const TensorInfo& tensor, std::string_view bytes) {
  require(array.dtype() == tensor.dtype && array.shape() == tensor.shape &&
              array.opaque() == tensor.opaque(),
          "an array is as it was listed");
  require(bytes_of(array) == bytes, "an array has the file's data");
}

void check_save(const Checkpoint& checkpoint, const Data& data, Random& random) {
  const std::vector<TensorInfo>& tensors = checkpoint.tensors();
  const bool as_npy = tensors.size() == 1 && tensors[0].dtype == DType::complex128;
  SaveOptions options;
  if (!as_npy && random() % 2 == 0) {
    options.shard_bytes = 1 + random() % 64;
  }
  const fs::path& folder = scratch().outputs;
  fs::remove_all(folder);
  fs::create_directories(folder);
  const Checkpoint again(
      checkpoint.save(folder / (as_npy ? "x.npy" : "x.safetensors"), options).back());
  require(again.metadata() == checkpoint.metadata(), "a save keeps the metadata");
  const auto arrays = again.load();
  require(arrays.size() == tensors.size(), "a save keeps the tensors");
  for (const TensorInfo& tensor : tensors) {
    check_array(arrays.at(as_npy ? "x" : tensor.name), tensor, data.at(tensor.name));
  }
}

}  // namespace

void require(bool holds, std::string_view property) {
  if (!holds) {
    std::cerr << "This doesn't hold: " << property << '\n';
    std::abort();
  }
}

fs::path write_input(const std::string& name, std::string_view contents) {
  fs::path path = scratch().inputs / name;
  fs::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  require((file << contents << std::flush).good(), "the input can be written");
  return path;
}

std::string noise(std::size_t size) {
  std::string bytes(size, '\0');
  std::generate(bytes.begin(), bytes.end(), Random());
  return bytes;
}

std::string safetensors_file(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length))
      .append(header)
      .append(data);
}

void check_refusal(const Error& error) {
  const std::string message = error.what();
  require(message.starts_with(scratch().inputs.native()), "a refusal names the file");
  require(message.size() < 8192, "a refusal is short");
  require(std::none_of(message.begin(), message.end(), [](unsigned char c) { return c < ' '; }),
          "a refusal is one line");
  using Handler = nlohmann::json::error_handler_t;
  const nlohmann::json text = message;
  require(text.dump(-1, ' ', false, Handler::ignore) == text.dump(-1, ' ', false, Handler::replace),
          "a refusal is UTF-8");
}

std::optional<Checkpoint> try_to_open(const fs::path& path) {
  try {
    // Half of the lone files come through a caller's function.
    if (!fs::is_regular_file(path) || path.extension() == ".json" || fs::file_size(path) % 2 == 0) {
      return Checkpoint(path);
    }
    std::ifstream file(path, std::ios::binary);
    const std::string bytes(std::istreambuf_iterator<char>(file), {});
    return Checkpoint(Source{path, bytes.size(), [bytes](std::uint64_t offset, auto dst) {
                               require(offset + dst.size() <= bytes.size(),
                                       "a read lies within its source");
                               bytes.copy(reinterpret_cast<char*>(dst.data()), dst.size(), offset);
                             }});
  } catch (const FormatError& error) {
    check_refusal(error);
    return std::nullopt;
  }
}

void check_checkpoint(const Checkpoint& checkpoint, const Data& data, std::string_view input) {
  Random random(std::hash<std::string_view>{}(input));
  const auto arrays = checkpoint.load();
  require(checkpoint.tensors().size() == data.size() && arrays.size() == data.size(),
          "each tensor is listed and loaded once");
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    require(&checkpoint.tensor(tensor.name) == &tensor, "a tensor is found by its name");
    require(tensor.nbytes == product(tensor.shape) * element_size(tensor.dtype),
            "a tensor's size follows from its shape");
    check_array(arrays.at(tensor.name), tensor, data.at(tensor.name));
    check_read(checkpoint, tensor, data.at(tensor.name), random);
  }
  check_save(checkpoint, data, random);
}

}  // namespace tonnage::fuzz
