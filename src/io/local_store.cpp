// The local file system as a store.
#include <fmt/format.h>

#include "io/local_source.hpp"
#include "io/local_writer.hpp"
#include "io/store.hpp"
#include "os/paths.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

std::string text_of(os::FileId id) { return fmt::format("{} {}", id.first, id.second); }

class LocalStore final : public Store {
 public:
  bool is_local() const override { return true; }
  bool has(const fs::path& path) const override { return os::has_entry(path); }
  bool is_file(const fs::path& path) const override { return is_regular_file(os::status_of(path)); }
  bool is_folder(const fs::path& path) const override { return os::is_folder(path); }
  std::set<std::string> list_if(
      const fs::path& folder,
      const std::function<bool(std::string_view)>& is_wanted) const override {
    return os::entries_in(folder, is_wanted);
  }
  fs::path absolute(const fs::path& path) const override { return os::absolute_path(path); }
  std::string id_of(const fs::path& path) const override {
    const std::optional<os::FileId> id = os::id_of(path);
    return id ? text_of(*id) : "";
  }
  std::chrono::seconds age_of(const fs::path& path) const override {
    std::error_code error;
    const fs::file_time_type changed = fs::last_write_time(path, error);
    return error ? std::chrono::seconds()
                 : duration_cast<std::chrono::seconds>(fs::file_time_type::clock::now() - changed);
  }

  SourcePtr open(const fs::path& path) const override { return open_local(path); }
  bool has_replaced(const Source& opened) const override {
    return os::id_of(opened.path()) != opened.local_file()->id();
  }

  std::unique_ptr<FolderWriter> write_to(const fs::path& folder,
                                         MissingFolder missing) const override {
    return local_writer(folder, missing);
  }
};

}  // namespace

std::string local_id(const os::File& file) { return text_of(file.id()); }

StorePtr local_store() { return std::make_shared<LocalStore>(); }

}  // namespace tonnage::io
