#include <fmt/format.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <span>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "signals.hpp"
#include "verbs.hpp"

namespace tonnage::cli {
namespace {

void print(const Report& report, bool as_json) {
  // A path needn't be UTF-8, but JSON must be.
  const std::string text =
      as_json ? report.json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n" : report.text;
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw SystemError("can't write the output", errno);
  }
}

/// Lets each of many shards stay open, and makes a limit on files' sizes an error and not a kill.
void prepare_process() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    static_cast<void>(setrlimit(RLIMIT_NOFILE, &files));  // If not, an open names the limit.
  }
  if (std::signal(SIGXFSZ, SIG_IGN) == SIG_ERR) {
    throw SystemError("can't handle signals", errno);
  }
}

void add_open_options(CLI::App& command, OpenOptions& options, const char* of_variant) {
  command.add_option("--variant", options.variant, of_variant);
  command.add_option("--key", options.key,
                     "Take only what lies under this key, such as state_dict or a pipeline's unet");
  command.add_flag("--dequantize", options.dequantize, "Decode quantised weights to numbers");
  command
      .add_option("--connections", options.remote.connections,
                  "The most requests at a time to a URL")
      ->check(CLI::Range(1, 256).description(""))
      ->capture_default_str();
}

void add_only_option(CLI::App& command, std::vector<std::string>& only) {
  command.add_option("--only", only, "Take only tensors whose names match; repeatable")
      ->type_name("GLOB")
      ->allow_extra_args(false);
}

void add_diff_options(CLI::App& command, DiffOptions& options, const char* of_path) {
  command.add_option("A", options.sides[0].path, of_path)->required();
  command.add_option("B", options.sides[1].path, "The checkpoint to compare it with")->required();
  command
      .add_option("--tolerance", options.tolerance,
                  "Compare numbers, not dtypes and bits, and accept differences up to this")
      ->check(CLI::Number.description(""));
  command
      .add_option("--relative-tolerance", options.relative_tolerance,
                  "The same, as a share of the larger float; the two tolerances add up")
      ->check(CLI::Number.description(""));
  add_only_option(command, options.only);
  add_open_options(command, options.opening, "The variant to compare, such as fp16");
  command.add_option("--key-a", options.sides[0].key, "--key for A alone");
  command.add_option("--key-b", options.sides[1].key, "--key for B alone");
  command.add_option("--variant-a", options.sides[0].variant, "--variant for A alone");
  command.add_option("--variant-b", options.sides[1].variant, "--variant for B alone");
  command.add_flag("--skip-objects", options.opening.skip_objects,
                   "Compare the tensors of a PyTorch file that also holds what can't be read");
  command.footer("Exits with 0 if the tensors agree, 1 if they differ, and 2 after an error.");
}

template <class Options>
void add_conversion_options(CLI::App& command, Options& options, std::vector<std::string>& only) {
  add_only_option(command, only);
  command.add_option_function<std::string>(
      "--dtype", [&](const std::string& text) { options.dtype = parse_dtype(text); },
      "A float dtype for the weights, such as bf16; scalars and quantised weights stay as they "
      "are");
  command.add_option("--keep", options.keep, "Don't convert tensors whose names match; repeatable")
      ->type_name("GLOB")
      ->allow_extra_args(false);
}

/// CLI11 would wrap a negative number, read a leading zero as octal, and take a bare unit for one.
std::string plain_size(const std::string& text) {
  if (text != "0" &&
      (text.find_first_of("123456789") != 0 || text.find_first_of(".,") != std::string::npos)) {
    throw CLI::ValidationError(fmt::format(
        "{} must be a whole number with no leading zero, and a unit if you like, such as 1500MB",
        detail::quote(text)));
  }
  return text;
}

/// An option that takes bytes, or a size such as 5GB or 512MiB.
template <class Bytes>
void add_size_option(CLI::App& command, const char* name, Bytes& value, const char* description) {
  command
      .add_option_function<std::size_t>(
          name,
          [name, &value](std::size_t bytes) {
            if (bytes > detail::max_bytes) {
              throw ValueError(fmt::format("{} can't be over 2^63 - 1 bytes", name));
            }
            value = bytes;
          },
          description)
      ->transform(CLI::AsSizeValue(true).description(""))
      ->transform(plain_size)  // The last one runs first.
      ->type_name("SIZE");
}

/// The parser's errors repeat the arguments, and a signed link may be among them.
std::string message_of(const std::exception& error, std::span<char*> arguments) {
  std::string text = error.what();
  for (const std::string argument : arguments) {
    if (const std::size_t at = text.find(argument); at != std::string::npos) {
      text.replace(at, argument.size(), without_secrets(argument));
    }
  }
  return detail::printable(text);
}

/// Returns the exit status. If it throws, `failure_status` is the one to exit with.
int run(int argc, char** argv, int& failure_status) {
  prepare_process();
  CLI::App app(
      "Loads models onto NVIDIA GPUs at the speed of the link, runs those that don't fit, and "
      "saves them while training goes on",
      "tonnage");
  app.set_version_flag("--version", TONNAGE_VERSION);
  app.require_subcommand(0, 1);

  int status = 0;
  bool as_json = false;
  app.add_flag("--json", as_json, "Print JSON");
  app.fallthrough();
  const auto verb = [&](const char* name, const char* description, std::function<Report()> action) {
    CLI::App* const command = app.add_subcommand(name, description);
    command->callback([&, action = std::move(action)] {
      const Report report = action();
      print(report, as_json);
      status = report.status;
    });
    return command;
  };

  verb("info", "Show the devices, the SIMD level and the threads", info);

  std::string path;
  const char* const checkpoint =
      "A model's or a pipeline's folder, an index of shards, or a file of safetensors, PyTorch, "
      "GGUF, .npy or .npz: a path, or a URL that starts with https://, http://, s3:// or hf://";
  LoadOptions options;
  OpenOptions opening{.on_warning = note};
  CLI::App* const inspecting =
      verb("inspect", "List a checkpoint's names, dtypes, shapes and metadata",
           [&] { return inspect(path, opening); });
  inspecting->add_option("FILE", path, checkpoint)->required();
  add_open_options(*inspecting, opening, "The variant to list, such as fp16");

  bool force = false;
  std::vector<std::string> only;
  CLI::App* const loading = verb("load", "Load a checkpoint, and report bytes, time and speed",
                                 [&] { return cli::load(path, opening, only, options, force); });
  loading->add_option("FILE", path, checkpoint)->required();
  loading->add_option_function<std::string>(
      "--device", [&](const std::string& text) { options.device = Device::parse(text); },
      "cpu (the default), pinned, cuda or cuda:N");
  add_conversion_options(*loading, options, only);
  add_open_options(*loading, opening, "The variant to load, such as fp16");
  loading->add_flag(
      "--force", force,
      "Go on though a tensor overflows or becomes all zeros, or a --keep matches nothing");
  loading->add_flag("--direct-io", options.direct_io,
                    "Read a file that isn't cached past the page cache");

  std::string out;
  SaveOptions saving;
  CLI::App* const converting = verb("convert", "Stream one checkpoint into another",
                                    [&] { return convert(path, opening, out, only, saving); });
  converting->add_option("IN", path, checkpoint)->required();
  converting
      ->add_option("OUT", out,
                   "A .safetensors or .npy file, or a folder, on a disk or at s3://; may be IN")
      ->required();
  add_conversion_options(*converting, saving, only);
  add_open_options(*converting, opening,
                   "The variant to convert, such as fp16, or to make if IN has none");
  converting
      ->add_option("--quantize", saving.quantize,
                   "Write the linear layers' weights as fp8 with scales")
      ->check(CLI::IsMember({"fp8-block", "fp8-channel"}));
  converting->add_flag(
      "--force", saving.force,
      "Go on though a tensor overflows or becomes all zeros, a --keep matches "
      "nothing, IN loses data, the folder OUT holds another checkpoint, or "
      "transformers couldn't load OUT; and round a 16-bit model's float32 tensors");
  add_size_option(*converting, "--shard-size", saving.shard_bytes,
                  "Write shards of at most this much data, such as 5GB or 512MiB, and their index");

  DiffOptions differing;
  CLI::App* const diff_verb =
      verb("diff", "Compare two checkpoints' tensors", [&] { return diff(differing); });
  diff_verb->preparse_callback([&](std::size_t) { failure_status = 2; });  // 1 means "they differ".
  add_diff_options(*diff_verb, differing, checkpoint);

  std::size_t mebibytes = 1024;
  verb("bench", "Measure this machine's ceilings, beside Tonnage's speed",
       [&] { return bench(mebibytes * detail::mib); })
      ->add_option("--mib", mebibytes, "The size of each copy in MiB; the targets are for 1024")
      ->check(CLI::Range(1, 1 << 20));

  ReplayOptions replaying;
  CLI::App* const replay_verb =
      verb("replay", "Replay an allocation trace on a pool, and report the memory it took",
           [&] { return replay(path, replaying); });
  replay_verb->add_option("TRACE", path, "A CSV file with the columns op, id and bytes")
      ->required();
  replay_verb->add_option_function<std::string>(
      "--device", [&](const std::string& text) { replaying.device = Device::parse(text); },
      "cpu (the default, which touches no page), pinned, cuda or cuda:N");
  add_size_option(*replay_verb, "--limit", replaying.limit,
                  "The most that the pool may reserve, in bytes or such as 12GB or 512MiB");
  replay_verb->add_option("--plot", replaying.plot, "Draw live and reserved memory over time")
      ->type_name("FILE.svg");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ExtrasError&) {
    if (!app.get_subcommands().empty()) {
      throw;
    }
    throw ValueError(fmt::format("unknown verb {}; `tonnage --help` lists them",
                                 detail::quote(without_secrets(app.remaining().at(0)))));
  }
  if (app.get_subcommands().empty()) {
    throw ValueError("no verb was given; `tonnage --help` lists them");
  }
  return status;
}

}  // namespace
}  // namespace tonnage::cli

int main(int argc, char** argv) {
  int status = 1;
  try {
    status = tonnage::cli::run(argc, argv, status);
  } catch (const std::bad_alloc&) {
    std::fputs("tonnage: out of host memory\n", stderr);
  } catch (const std::exception& error) {
    const std::span arguments(argv, static_cast<std::size_t>(argc));
    std::fprintf(stderr, "tonnage: %s\n", tonnage::cli::message_of(error, arguments).c_str());
  }
  tonnage::cli::deliver_interrupt();
  return status;
}
