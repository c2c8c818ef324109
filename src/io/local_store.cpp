// The local file system as a store.
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "io/local_sink.hpp"
#include "io/local_source.hpp"
#include "io/store.hpp"
#include "os/folder_lock.hpp"
#include "os/paths.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

std::string text_of(os::FileId id) { return fmt::format("{} {}", id.first, id.second); }

/// A folder that is made if it is missing, and goes again if it is left empty.
struct MadeFolder : detail::Immovable {
  MadeFolder(fs::path wanted, MissingFolder missing) {
    if (missing == MissingFolder::refuse || wanted.empty()) {
      return;
    }
    if (mkdir(wanted.c_str(), 0777) == 0) {
      path = std::move(wanted);
    } else if (errno != EEXIST) {
      os::fail_at(wanted, errno);
    }
  }
  // This fails, as it should, once there are files in the folder.
  ~MadeFolder() { static_cast<void>(rmdir(path.c_str())); }

  fs::path path;  // Empty if no folder was made.
};

class LocalWriter final : public FolderWriter {
 public:
  LocalWriter(const fs::path& path, MissingFolder missing)
      : made_(path, missing), folder_(path), in_place_(needs_writing_in_place(folder_)) {
    if (!made_.path.empty()) {
      os::Folder(made_.path / "..").sync();
    }
  }

  Way way() const override { return in_place_ ? Way::writes_in_place : Way::renames; }
  bool has(const std::string& name) const override { return folder_.has(name); }
  std::unique_ptr<Sink> create(const NewFile& file) override {
    return std::make_unique<LocalSink>(folder_, file, in_place_);
  }
  void commit(Sink& file, const std::string& name) override {
    dynamic_cast<LocalSink&>(file).publish(name);
  }
  void copy(const std::string& name, const std::string& second) override {
    if (!folder_.link(name, second)) {
      const SourcePtr original = open_local(folder_.path() / name);
      LocalSink file(folder_, {second, original->size(), name}, in_place_);
      file.write_all_of(*original);
      file.finish();
      file.publish(second);
    }
  }
  void remove(const std::string& name) override { folder_.remove(name); }
  void sync() override { folder_.sync(); }
  void take_turn(const std::function<void()>& waiting,
                 const std::function<void()>& action) override {
    if (in_place_) {  // There the lock's file couldn't be opened twice, and perhaps not removed.
      action();
      return;
    }
    const os::FolderLock turn(folder_, waiting);
    action();
  }

 private:
  MadeFolder made_;
  os::Folder folder_;
  bool in_place_;
};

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
    return std::make_unique<LocalWriter>(folder, missing);
  }
};

}  // namespace

std::string local_id(const os::File& file) { return text_of(file.id()); }

StorePtr local_store() { return std::make_shared<LocalStore>(); }

}  // namespace tonnage::io
