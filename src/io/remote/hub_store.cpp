// One commit of a repository on the Hugging Face hub, as a store. It takes the files that the hub's
// own cache has of that commit, and never writes there.
#include <fmt/format.h>

#include <cerrno>
#include <nlohmann/json.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/urls.hpp>

#include "io/local_source.hpp"
#include "io/remote/object.hpp"
#include "io/remote/remote_store.hpp"
#include "os/paths.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

/// The first of the variables that is set, with "~" for the user's home.
fs::path folder_in(std::initializer_list<const char*> names, const fs::path& otherwise) {
  const std::string text = variable(names);
  return text.empty()
             ? otherwise
             : fs::path(text.starts_with("~/") ? variable({"HOME"}) + text.substr(1) : text);
}

fs::path hub_home() {
  const fs::path caches = folder_in({"XDG_CACHE_HOME"}, folder_in({"HOME"}, "/") / ".cache");
  return folder_in({"HF_HOME"}, caches / "huggingface");
}

bool is_switched_on(std::initializer_list<const char*> names) {
  const std::string value = detail::lower_case(variable(names));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

std::string first_word_of(const std::string& text) {
  const std::size_t begin = std::min(text.size(), text.find_first_not_of(" \t\r\n"));
  return text.substr(begin, text.find_first_of(" \t\r\n", begin) - begin);
}

/// Empty if there is no such file.
std::string first_word_in(const fs::path& path) {
  return first_word_of(os::start_of(path, 16 * detail::kib));
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// hf://[datasets/]org/name[@revision], which the rest of the URL follows.
struct Repository {
  explicit Repository(const std::string& url) {
    std::string_view rest = std::string_view(url).substr(std::size("hf://") - 1);
    const auto take_until = [&](const char* ends) {
      const std::string_view taken = rest.substr(0, rest.find_first_of(ends));
      rest.remove_prefix(taken.size());
      return std::string(taken);
    };
    const auto skips = [&](std::string_view start) {
      const bool is_there = rest.starts_with(start);
      rest.remove_prefix(is_there ? start.size() : 0);
      return is_there;
    };
    kind = skips("datasets/") ? "datasets" : skips("spaces/") ? "spaces" : "models";
    owner = take_until("/@");
    name = skips("/") ? take_until("/@") : "";
    if (skips("@")) {
      revision = skips("refs/pr/") ? "refs/pr/" : skips("refs/convert/") ? "refs/convert/" : "";
      revision += unescaped(take_until("/"));
    }
    root = url.substr(0, url.size() - rest.size());
    if (owner.empty() || name.empty() || revision.empty() ||
        escaped(owner + name) != owner + name || owner.starts_with('.') || name.starts_with('.') ||
        revision.starts_with('/') || revision.find("..") != std::string::npos) {
      throw ValueError(detail::shown(url) +
                       ": a URL of the hub is hf://org/name, and then optionally @revision and "
                       "/a/path");
    }
  }

  std::string id() const { return owner + '/' + name; }

  std::string kind;
  std::string owner;
  std::string name;
  std::string revision = "main";
  std::string root;
};

class HubClient final : public Client {
 public:
  HubClient(const std::string& name, const Remote& remote)
      : Client(name + ": the hub's endpoint", endpoint(), remote),
        token_(first_word_of(variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}))) {
    if (is_switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) {
      token_.clear();
    } else if (token_.empty()) {
      token_ = first_word_in(folder_in({"HF_TOKEN_PATH"}, hub_home() / "token"));
    }
  }

 private:
  // `Remote`'s endpoint is a bucket's, which must not get the hub's token.
  static std::string endpoint() {
    const std::string given = variable({"HF_ENDPOINT"});
    return given.empty() ? "https://huggingface.co" : given;
  }

  void sign(Request& request) const override {
    if (!token_.empty()) {
      request.headers.emplace("authorization", "Bearer " + token_);
    }
  }

  std::string reason_in(const Exchange& reply, const std::string& /*text*/) const override {
    return reply.header("x-error-code");
  }

  std::string likely_cause(const Request& sent, int status,
                           const std::string& reason) const override {
    if (status == 401 || status == 403) {
      return fmt::format("the model is gated, private or missing; {}",
                         token_.empty() ? "run `hf auth login`, or set HF_TOKEN"
                                        : "check that your token may read it");
    }
    return status == 404 ? "the hub has no such model, revision or file"
                         : Client::likely_cause(sent, status, reason);
  }

  std::string token_;
};

class HubStore final : public RemoteStore {
 public:
  HubStore(const Repository& repository, const Remote& remote)
      : RemoteStore(repository.root, {}), name_(detail::shown(repository.root)) {
    const fs::path cached =
        folder_in({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() / "hub") /
        fmt::format("{}--{}--{}", repository.kind, repository.owner, repository.name);
    if (is_switched_on({"HF_HUB_OFFLINE"})) {
      commit_ = is_commit(repository.revision)
                    ? repository.revision
                    : first_word_in(cached / "refs" / repository.revision);
    } else {
      client_ = std::make_shared<HubClient>(name_, remote);
      ask_for_files(repository);
    }
    snapshot_ = cached / "snapshots" / commit_;
    if (!client_ && !(is_commit(commit_) && os::is_folder(snapshot_))) {
      refuse_offline(name_);
    }
    files_url_ =
        fmt::format("/{}{}/resolve/{}/", repository.kind == "models" ? "" : repository.kind + '/',
                    repository.id(), commit_);
  }

  bool is_file(const fs::path& path) const override {
    const std::string key = key_of(path);
    return client_ ? keys_.contains(key) : is_regular_file(os::status_of(snapshot_ / key));
  }
  bool has_replaced(const Source& /*opened*/) const override { return false; }

 private:
  [[noreturn]] static void refuse_offline(const std::string& name) {
    throw SystemError(name + ": HF_HUB_OFFLINE is set, and the hub's cache doesn't have it", ENOENT,
                      name);
  }

  void ask_for_files(const Repository& repository) {
    const Answer answer =
        client_->ask({name_, fmt::format("/api/{}/{}/revision/{}", repository.kind, repository.id(),
                                         escaped(repository.revision))});
    try {
      const auto info = nlohmann::json::parse(answer.text);
      info.at("sha").get_to(commit_);
      for (const nlohmann::json& file : info.at("siblings")) {
        keys_.insert(file.at("rfilename").get<std::string>());
      }
    } catch (const nlohmann::json::exception&) {
      commit_.clear();
    }
    if (!is_commit(commit_)) {
      throw FormatError(name_ + ": the reply names no commit and files; is the endpoint a hub?");
    }
  }

  SourcePtr open_anew(const fs::path& path) const override {
    const std::string key = key_of(path);
    if (is_regular_file(os::status_of(snapshot_ / key))) {
      os::Descriptor file(::open((snapshot_ / key).c_str(), O_RDONLY | O_CLOEXEC));
      return local_source(os::File(std::move(file), detail::shown(path), path));
    }
    if (!client_) {
      refuse_offline(detail::shown(path));
    }
    return open_object(client_, {path, files_url_ + escaped_path(key), commit_});
  }

  Folder list_anew(const fs::path& path) const override {
    const std::string key = key_of(path);
    Folder folder;
    if (!client_ && os::is_folder(snapshot_ / key)) {
      for (const std::string& name : os::entries_in(snapshot_ / key, [](auto) { return true; })) {
        (os::is_folder(snapshot_ / key / name) ? folder.folders : folder.files).insert(name);
      }
    }
    const std::string start = key.empty() ? key : key + '/';
    for (auto at = keys_.lower_bound(start); at != keys_.end() && at->starts_with(start); ++at) {
      const std::size_t slash = at->find('/', start.size());
      (slash != std::string::npos ? folder.folders : folder.files)
          .insert(at->substr(start.size(), slash - start.size()));
    }
    folder.exists = !folder.files.empty() || !folder.folders.empty();
    return folder;
  }

  std::string name_;
  /// Null while offline.
  ClientPtr client_;
  std::string commit_;
  std::set<std::string> keys_;
  fs::path snapshot_;
  std::string files_url_;
};

}  // namespace

StoredPath in_hub_store(const std::string& url, const Remote& remote) {
  return {std::make_shared<HubStore>(Repository(url), remote), url};
}

}  // namespace tonnage::io
