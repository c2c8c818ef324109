#pragma once

#include <concepts>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tonnage/arrangement.hpp>
#include <tonnage/array.hpp>
#include <tonnage/copy.hpp>
#include <tonnage/export.hpp>
#include <tonnage/packed.hpp>
#include <tonnage/remote.hpp>
#include <tonnage/sink.hpp>
#include <tonnage/source.hpp>
#include <variant>
#include <vector>

namespace tonnage {

namespace checkpoint {
struct Contents;
}
namespace detail {
struct CheckpointAccess;
}

using Metadata = std::map<std::string, std::string>;

struct TensorInfo {
  std::string name;
  DType dtype{};
  Shape shape;
  std::size_t nbytes = 0;
  /// Set if the encoding isn't plain. `dtype` and `shape` then describe its bytes, and `numbers` is
  /// the shape that those stand for.
  const Encoding* carried = nullptr;
  Shape numbers{};
  /// For the library: set where a load brings a weight's packed form as bytes.
  std::shared_ptr<const detail::Packing> packing{};

  const Encoding& encoding() const { return carried != nullptr ? *carried : Encoding::of(dtype); }
  /// The shape that the file gives it.
  const Shape& shape_of_numbers() const { return carried != nullptr ? numbers : shape; }
  /// The encoding's name and the shape of the numbers, or nothing if the encoding is plain.
  std::optional<Opaque> opaque() const {
    return carried != nullptr ? std::optional(Opaque{std::string(carried->name), numbers})
                              : std::nullopt;
  }
};

/// Hears how many of the source's bytes are done: first none, last all, and often between. It runs
/// on the calling thread. Returning false ends the call with CancelledError.
using Progress = std::function<bool(std::size_t done, std::size_t total)>;

/// Hears of each tensor in which a float was too large for the float that it became, and of each
/// that the option `dtype` turned into all zeros. Without a handler, a call with that option fails
/// instead. It runs on the calling thread once all data has moved, before the last call of
/// Progress, and before a save replaces anything.
using OverflowHandler = std::function<void(const std::string& name)>;

struct OpenOptions {
  /// Such as "fp16", for the files that transformers and diffusers name so. Empty for the default.
  std::string variant{};
  WarningHandler on_warning{};
  /// Names or shell patterns, such as "*.mlp.*". The checkpoint then has only the tensors that
  /// match one. A pattern that matches nothing gets a warning.
  std::optional<std::vector<std::string>> only{};
  /// A subtree, such as "state_dict". The checkpoint then has only what lies under it, and the
  /// names lose that start.
  std::string key{};
  /// Lists each quantised weight as numbers, under the name and the shape that the unquantised
  /// model has, and without its scales. Its dtype is the config's, or else float32. Reads decode
  /// it.
  bool dequantize = false;
  /// Takes the tensors of a PyTorch file that also holds other classes' objects, and warns of all
  /// that it leaves out. Without this, such a file is refused. No code runs either way.
  bool skip_objects = false;
  Remote remote{};
};

struct LoadOptions {
  Device device = Device::cpu();
  /// A float dtype for the float16, bfloat16, float32 and float64 tensors. It leaves alone those
  /// with no axes and all that belongs to a quantised weight, and an fp8 dtype leaves vectors too.
  /// If a value overflows, or a tensor becomes all zeros, the call throws ValueError, unless there
  /// is an `on_overflow`.
  std::optional<DType> dtype{};
  /// Shell patterns, such as "*norm*", of more tensors that `dtype` doesn't apply to.
  std::vector<std::string> keep{};
  /// The stream that the arrays belong to. The load is complete on return either way.
  Stream stream{};
  Progress progress{};
  OverflowHandler on_overflow{};
  /// Reads files that aren't cached past the page cache: faster, but the next load is cold too.
  /// A checkpoint larger than the host's memory is always read so.
  bool direct_io = false;
  /// As in OpenOptions, for the `load` that takes a path.
  std::string variant{};
  WarningHandler on_warning{};
  /// As in OpenOptions. No other tensor is read.
  std::optional<std::vector<std::string>> only{};
  /// For `cpu`: gives arrays that map the file, and so share the page cache with other processes.
  /// Writes to them never reach the file, but they change or fault if it is rewritten in place.
  /// Tensors that must be converted or rearranged, or that are misaligned, are read as usual.
  bool mmap = false;
  /// As in OpenOptions, for the `load` that takes a path.
  std::string key{};
  /// As in OpenOptions. A decoded weight is rounded once, to `dtype` if that is given.
  bool dequantize = false;
  /// For the `load` that takes a path.
  Remote remote{};
};

/// The indices from `begin` up to `end` on one axis, and all of the other axes. They are those of
/// `TensorInfo::shape`, so they count bytes on the last axis unless the encoding is plain.
struct Slice {
  std::size_t axis = 0;
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// `count` indices on one axis, from `begin` on and `step` apart.
struct Steps {
  std::size_t begin = 0;
  std::size_t count = 0;
  std::size_t step = 1;
};

struct ReadRequest {
  std::string name;
  /// Takes the elements in row-major order, converted to its dtype. It may have any layout.
  Operand dst;
  /// Without one, the whole tensor.
  std::optional<Slice> slice{};
  /// Indices on the first axis of the tensor, its slice or its box, as `gather` takes them.
  std::optional<Operand> rows{};
  /// Takes only these indices on the first axes of the tensor or its slice.
  std::vector<Steps> box{};
};

/// What to read of one tensor, and where to put it.
struct TensorOptions {
  Device device = Device::cpu();
  /// Any dtype, to which it is converted exactly as asked.
  std::optional<DType> dtype{};
  /// As in ReadRequest.
  std::optional<Slice> slice{};
  std::optional<Operand> rows{};
  Stream stream{};
};

/// As in LoadOptions, but a read converts exactly as asked, and an overflow is no error.
struct ReadOptions {
  /// The read follows this stream's earlier work, and is complete on return.
  Stream stream{};
  Progress progress{};
  OverflowHandler on_overflow{};
  bool direct_io = false;
  /// Hears the index of each request, in order, once its destination is filled and may be used. The
  /// read then goes in steps of 64 MiB, and waits for this callback between them.
  std::function<void(std::size_t request)> on_read{};
};

struct SaveOptions {
  /// UTF-8. It adds to, and overrides, that of a checkpoint that is being saved.
  Metadata metadata{};
  /// As in LoadOptions.
  std::optional<DType> dtype{};
  std::vector<std::string> keep{};
  /// Writes shards of at most this much data, and their index. A larger tensor gets its own shard.
  std::optional<std::size_t> shard_bytes{};
  /// The save follows this stream's earlier work, and is complete on return.
  Stream stream{};
  Progress progress{};
  OverflowHandler on_overflow{};
  /// Writes safetensors even under a name that stands for another format, such as "model.bin".
  bool any_name = false;
  /// Names the files as transformers and diffusers name this variant's, such as "fp16".
  std::string variant{};
  /// Allows a save that loses some of its source, that transformers couldn't load, or whose `keep`
  /// matches nothing. Also lets `dtype` round the float32 tensors of a model mostly in 16 bits, and
  /// allows replacing a checkpoint on a mount that can't rename.
  bool force = false;
  WarningHandler on_warning{};
  /// For `save_async`: the most host memory that its snapshot takes. The default is a quarter of
  /// what is free, divided among the host's ranks.
  std::optional<std::size_t> budget{};
  /// "fp8-block" or "fp8-channel": writes the linear layers' weights as fp8 with scales, except for
  /// those in `keep`, and declares that in the metadata and in a folder's config.json.
  std::string quantize{};
  /// For a path that starts with s3://.
  Remote remote{};
};

// In the background, `progress` and `on_overflow` run on the job's thread. A job that can't open or
// write a file fails, and an error in the call's arguments is thrown at once.
using LoadJob = JobOf<std::map<std::string, Array>>;
using SaveJob = JobOf<std::vector<std::filesystem::path>>;

/// A tensor's name and its data.
using Item = std::pair<std::string, Array>;

/// A checkpoint's tensors one at a time, for one pass by one thread. It reads ahead in the
/// background, by at most 256 MiB or one tensor, and stops when it is destroyed. A forked child
/// can't go on with it.
class TONNAGE_API Items {
 public:
  Items(Items&& other) noexcept;
  Items& operator=(Items&& other) noexcept;
  ~Items();

  /// Waits for the next tensor. Nothing after the last, or after an error.
  std::optional<Item> next();

  struct Iterator {
    Item& operator*() { return item.value(); }
    void operator++() {
      item.reset();
      item = items->next();
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return !item; }

    Items* items;
    std::optional<Item> item;
  };
  Iterator begin() { return {this, next()}; }
  static std::default_sentinel_t end() { return {}; }

 private:
  friend class Checkpoint;
  struct State;

  explicit Items(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// An open checkpoint. Copies share its files, and calls are safe from any thread. If a file is
/// rewritten in place meanwhile, calls that read it throw FormatError.
class TONNAGE_API Checkpoint {
 public:
  /// Takes a model's folder, an index of shards, or a file of safetensors, PyTorch, GGUF, .npy or
  /// .npz, or the URL of any of those, and reads and checks the headers alone. Throws SystemError
  /// or FormatError. A diffusers pipeline's folder lists its tensors as "component.name".
  explicit Checkpoint(const std::filesystem::path& path, const OpenOptions& options = {});
  /// Takes one such file that has no path, and so no shards, variants or config beside it.
  explicit Checkpoint(const Source& source, const OpenOptions& options = {});

  // A move is a copy, so that no handle is ever null.
  Checkpoint(const Checkpoint&) = default;
  Checkpoint& operator=(const Checkpoint&) = default;
  ~Checkpoint() = default;

  /// In the order of the files: that of the data in safetensors, and of the names in the others.
  const std::vector<TensorInfo>& tensors() const& noexcept;
  /// Throws ValueError if there is none of that name.
  const TensorInfo& tensor(std::string_view name) const&;
  const Metadata& metadata() const& noexcept;
  // A temporary gives copies, so that a loop over `Checkpoint(path).tensors()` is safe.
  std::vector<TensorInfo> tensors() const&& { return tensors(); }
  TensorInfo tensor(std::string_view name) const&& { return tensor(name); }
  Metadata metadata() const&& { return metadata(); }
  bool contains(std::string_view name) const noexcept;
  /// Whether the files have an entry for metadata, even an empty one.
  bool has_metadata() const noexcept;
  /// For GGUF, the type of each value of the metadata, such as "uint32" or "string[]". A value that
  /// isn't a "string" is JSON. Empty for the other formats, which have only strings.
  Metadata metadata_types() const;
  /// What the files hold besides tensors: the name of each, and what it is.
  std::vector<std::pair<std::string, std::string>> left_out() const;
  /// The bytes that the tensors take in the files. A decoded weight counts as its codes and scales.
  std::size_t stored_bytes() const;
  /// Text that differs between two opens of a path if its files have changed in between.
  std::string version() const;

  /// The same files with only the tensors that match a pattern, as the option `only` gives them. A
  /// pattern that matches nothing is a ValueError, unless there is an `on_warning` to tell.
  Checkpoint select(const std::vector<std::string>& only,
                    const WarningHandler& on_warning = {}) const;
  /// The same files as the option `dequantize` gives them.
  Checkpoint dequantized() const;
  /// The same files with only these tensors, which are renamed, viewed or joined. Nothing is read:
  /// a later read takes each range straight to its place. Throws ValueError for an arrangement that
  /// doesn't fit its tensors.
  Checkpoint rearrange(const std::vector<std::pair<std::string, Arrangement>>& tensors) const;

  // These take or give one item for each tensor. Without `dtypes`, each tensor keeps its own.

  /// The dtypes that a load with these two options gives.
  std::vector<DType> loaded_dtypes(std::optional<DType> dtype,
                                   const std::vector<std::string>& keep = {}) const;
  /// The index of the first tensor whose memory a load shares with each: its own unless it is tied.
  std::vector<std::size_t> ties(std::span<const DType> dtypes = {}) const;
  /// The arrays that the option `mmap` gives without a copy, and nothing for the other tensors.
  std::vector<std::optional<Array>> map(std::span<const DType> dtypes = {}) const;

  /// Loads every tensor into memory of its own, which only a PyTorch file's tied tensors share.
  /// After an error all of it is freed.
  std::map<std::string, Array> load(const LoadOptions& options = {}) const;
  /// `load` with `dequantize`, except that each quantised weight stays packed, to be decoded at its
  /// use. That is Python's `dequantize="on_use"`.
  std::map<std::string, std::variant<Array, Packed>> load_packed(
      const LoadOptions& options = {}) const;
  /// Allocates, and then reads in the background.
  LoadJob load_async(const LoadOptions& options = {}) const;

  /// Loads every tensor into the caller's memory, and doesn't tie or map any. On the calling
  /// thread, `allocate` gets each tensor as the options make it, and gives a new destination of
  /// that dtype and size on their device. Once the call has returned or thrown, nothing writes to
  /// that memory.
  void load_into(const std::function<Operand(const TensorInfo& tensor)>& allocate,
                 const LoadOptions& options = {}) const;

  /// Loads the tensors as they are asked for, in the order of the files.
  Items items(const LoadOptions& options = {}) const;

  /// Reads one tensor, or a part of it, into memory of its own. A part of a carried encoding keeps
  /// it, and must be whole blocks.
  Array read(std::string_view name, const TensorOptions& options = {}) const;

  /// Runs all requests as one job. An unknown name, a range outside a tensor, and a destination
  /// that has the wrong size or shape or overlaps another are refused before anything is written.
  /// After a failed or cancelled read, the destinations hold a part of the data.
  void read(std::span<const ReadRequest> requests, const ReadOptions& options = {}) const;
  void read(std::initializer_list<ReadRequest> requests, const ReadOptions& options = {}) const {
    read(std::span(requests.begin(), requests.size()), options);
  }
  /// Checks the requests as `read` does, and then reads in the background. The callbacks run on the
  /// job's thread. Later work on any stream doesn't wait for the job.
  Job read_async(std::span<const ReadRequest> requests, const ReadOptions& options = {}) const;
  Job read_async(std::initializer_list<ReadRequest> requests,
                 const ReadOptions& options = {}) const {
    return read_async(std::span(requests.begin(), requests.size()), options);
  }

  /// Streams the tensors and the metadata to `path`, in bounded memory, as `tonnage::save` does.
  /// `path` may be this checkpoint's own, and this handle goes on reading the old data. From a
  /// model's or a pipeline's folder to another, it takes the configs and the tokenizers along.
  std::vector<std::filesystem::path> save(const std::filesystem::path& path,
                                          const SaveOptions& options = {}) const;
  void save(const Sink& sink, const SaveOptions& options = {}) const;

 private:
  friend struct detail::CheckpointAccess;

  Checkpoint(checkpoint::Contents&& opened, const OpenOptions& options);
  explicit Checkpoint(std::shared_ptr<const checkpoint::Contents> contents)
      : contents_(std::move(contents)) {}

  std::shared_ptr<const checkpoint::Contents> contents_;
};

/// Opens a checkpoint and loads all of it.
TONNAGE_API std::map<std::string, Array> load(const std::filesystem::path& path,
                                              const LoadOptions& options = {});
TONNAGE_API std::map<std::string, Array> load(const Source& source,
                                              const LoadOptions& options = {});

/// Writes arrays from any devices as safetensors, or one array as .npy if `path` ends so. A file's
/// path replaces that file alone. A folder, an index or `shard_bytes` replaces the whole checkpoint
/// of that name. Until the new one is whole and on the disk, `path` opens the old one, whatever
/// goes wrong. Returns the checkpoint's files; the last is the one to open.
TONNAGE_API std::vector<std::filesystem::path> save(const std::filesystem::path& path,
                                                    const std::map<std::string, Array>& arrays,
                                                    const SaveOptions& options = {});

/// Sends one safetensors file to a sink, from its first byte to its last, in bounded memory. After
/// an error the sink has less than the whole file. Options that need a folder throw ValueError.
TONNAGE_API void save(const Sink& sink, const std::map<std::string, Array>& arrays,
                      const SaveOptions& options = {});

/// Opens a checkpoint, allocates, and then reads in the background.
TONNAGE_API LoadJob load_async(const std::filesystem::path& path, const LoadOptions& options = {});

/// `save` in the background. The file holds the values of the moment of the call: once it returns,
/// the arrays may change or go. It copies them to the host's memory within `budget`, and writes
/// what doesn't fit before it returns. Saves to one path take effect in the order of their calls.
TONNAGE_API SaveJob save_async(const std::filesystem::path& path,
                               const std::map<std::string, Array>& arrays,
                               const SaveOptions& options = {});

namespace detail {

TONNAGE_API std::vector<std::filesystem::path> save(const std::filesystem::path& path,
                                                    const std::map<std::string, Operand>& arrays,
                                                    const SaveOptions& options);
TONNAGE_API void save(const Sink& sink, const std::map<std::string, Operand>& arrays,
                      const SaveOptions& options);
TONNAGE_API SaveJob save_async(const std::filesystem::path& path,
                               const std::map<std::string, Operand>& arrays,
                               const SaveOptions& options);

}  // namespace detail

/// These take views or any operands. The file is row-major, and no whole copy is made for that.
template <class Value = Operand>
requires std::same_as<Value, View> || std::same_as<Value, Operand>
    std::vector<std::filesystem::path> save(const std::filesystem::path& path,
                                            const std::map<std::string, Value>& views,
                                            const SaveOptions& options = {}) {
  return detail::save(path, {views.begin(), views.end()}, options);
}

template <class Value = Operand>
requires std::same_as<Value, View> || std::same_as<Value, Operand>
void save(const Sink& sink, const std::map<std::string, Value>& views,
          const SaveOptions& options = {}) {
  detail::save(sink, {views.begin(), views.end()}, options);
}

template <class Value = Operand>
requires std::same_as<Value, View> || std::same_as<Value, Operand> SaveJob
save_async(const std::filesystem::path& path, const std::map<std::string, Value>& views,
           const SaveOptions& options = {}) {
  return detail::save_async(path, {views.begin(), views.end()}, options);
}

}  // namespace tonnage
