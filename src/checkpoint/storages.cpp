// A PyTorch file as its storages, for a binding that rebuilds the saved object around them.
#include <tonnage/interop/checkpoint_access.hpp>

#include "checkpoint/contents.hpp"
#include "checkpoint/conversion.hpp"
#include "formats/common.hpp"
#include "formats/pytorch.hpp"
#include "io/source.hpp"

namespace tonnage::detail {
namespace {

/// A storage is converted only if every tensor in it is, and messages call it by one of those.
void plan_conversion(const formats::TorchFile& file, DType dtype,
                     const std::vector<std::string>& keep, std::vector<DType>& dtypes,
                     std::vector<std::string>& names) {
  const formats::Listing listing = list_tensors(file, formats::TensorsOf::the_object);
  const std::vector<DType> of_tensors =
      checkpoint::choose_dtypes(listing.tensors, dtype, keep, listing.tensors);
  std::vector<bool> is_seen(dtypes.size());
  for (std::size_t at = 0; at < of_tensors.size(); ++at) {
    const std::size_t storage = listing.places[at].storage.value();
    const DType own = file.storages[storage].dtype;
    const bool converts = listing.tensors[at].dtype == own && of_tensors[at] != own;
    dtypes[storage] = converts && (!is_seen[storage] || dtypes[storage] != own) ? dtype : own;
    names[storage] = is_seen[storage] ? names[storage] : formats::as_utf8(listing.tensors[at].name);
    is_seen[storage] = true;
  }
}

PickledStorages list_storages(const io::SourcePtr& source, std::optional<DType> dtype,
                              const std::vector<std::string>& keep) {
  const auto contents = std::make_shared<checkpoint::Contents>();
  const io::Source& opened = *source;
  contents->name = opened.name();
  return formats::naming(opened.name(), [&] {
    const bool is_zip = formats::starts_as_zip(formats::first_bytes(opened));
    formats::TorchFile file =
        is_zip ? read_pytorch(formats::Zip(opened)) : formats::read_old_pytorch(opened);
    opened.check_unchanged();
    PickledStorages result{
        CheckpointAccess::checkpoint_of(contents),
        std::string(file.pickle.parsed().substr(file.pickled.begin, file.pickled.size())),
        file.pickle.globals(), file.end, is_zip};
    std::vector<std::string> names;
    for (const formats::TorchStorage& storage : file.storages) {
      result.keys.push_back(storage.key);
      result.locations.push_back(storage.location);
      result.dtypes.push_back(storage.dtype);
      names.push_back(formats::as_utf8(storage.key));
    }
    if (dtype) {
      plan_conversion(file, *dtype, keep, result.dtypes, names);
    }
    for (const formats::TorchStorage& storage : file.storages) {
      contents->add(
          formats::describe_tensor(names[contents->tensors.size()], Encoding::of(storage.dtype),
                                   {storage.range.size() / element_size(storage.dtype)}),
          {.offset = storage.range.begin,
           .big_endian = file.is_big_endian,
           .file = storage.source});
    }
    formats::Listing listing{.sources = std::move(file.sources)};
    contents->opened->add(source, listing);
    return result;
  });
}

}  // namespace

PickledStorages CheckpointAccess::open_storages(const std::filesystem::path& path,
                                                std::optional<DType> dtype,
                                                const std::vector<std::string>& keep,
                                                const Remote& remote) {
  const auto [store, within] = io::find_store(path, remote);
  return list_storages(store->open(within), dtype, keep);
}

PickledStorages CheckpointAccess::open_storages(const Source& source, std::optional<DType> dtype,
                                                const std::vector<std::string>& keep) {
  return list_storages(io::open_callers(source), dtype, keep);
}

}  // namespace tonnage::detail
