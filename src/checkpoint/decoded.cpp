#include "checkpoint/decoded.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/open_sources.hpp"
#include "checkpoint/pipeline.hpp"
#include "formats/common.hpp"
#include "formats/fp8_config.hpp"
#include "formats/gguf.hpp"
#include "formats/model_config.hpp"
#include "formats/quantised_weights.hpp"
#include "formats/quantization_config.hpp"
#include "os/file.hpp"

namespace tonnage::checkpoint {
namespace {

using formats::Scheme;

/// The text of a config beside the checkpoint's files. Empty if there is no such file.
std::string text_beside(const Contents& contents, std::string_view entry) {
  const io::StorePtr& store = contents.location.store;
  const std::filesystem::path path = contents.location.found.parent_path() / entry;
  if (!store || !store->is_file(path)) {
    return {};
  }
  const io::SourcePtr file = store->open(path);
  if (file->size() > formats::max_header_bytes) {
    throw FormatError(file->name() + ": the config is over the limit of 100 MB");
  }
  return file->read_text(0, file->size());
}

/// Null if there is no such key.
const std::string* metadata_at(const Contents& contents, std::string_view key) {
  const auto found = contents.metadata.find(std::string(key));
  return found != contents.metadata.end() ? &found->second : nullptr;
}

/// What the files say of themselves. Nothing if that is nothing.
std::optional<Scheme> scheme_in_files(const Contents& contents) {
  const std::string* const config = metadata_at(contents, formats::quantization_key);
  if (const std::string* const layers = metadata_at(contents, formats::comfy_layers_key)) {
    // ModelOpt writes ComfyUI's list too, whichever layout it was asked for.
    if (config != nullptr && config->find("modelopt") != std::string::npos &&
        layers->find("nvfp4") != std::string::npos) {
      throw FormatError(
          fmt::format("the metadata declares NVFP4 both in {} and in {}, so its layout isn't clear",
                      formats::quantization_key, formats::comfy_layers_key));
    }
    return formats::parse_comfy_layers(*layers);
  }
  if (std::ranges::any_of(contents.tensors, [](const TensorInfo& tensor) {
        return tensor.name.ends_with("comfy_quant") || tensor.name.ends_with("scaled_fp8");
      })) {
    return Scheme(Scheme::Method::comfy);
  }
  if (config == nullptr) {
    return std::nullopt;
  }
  Scheme scheme = formats::parse_scheme(*config);
  scheme.is_own = formats::is_own_fp8_config(*config);
  scheme.may_be_rearranged =
      scheme.method == Scheme::Method::modelopt && formats::config_has(*config, "producer");
  return scheme;
}

/// What the configs beside the files declare.
Scheme scheme_in_folder(const Contents& contents, std::string_view config) {
  const std::filesystem::path folder = contents.location.found.parent_path();
  const std::string params = text_beside(contents, formats::params_entry);
  const std::string_view in_params = formats::quantization_in_config(params);
  std::vector<std::pair<std::string_view, std::string>> declared{
      {formats::config_entry, std::string(formats::quantization_in_config(config))}};
  for (const std::string_view entry : formats::quantization_entries) {
    declared.emplace_back(entry, text_beside(contents, entry));
  }
  // A folder of Mistral's may hold the model twice, and each copy has its own config.
  const bool is_mistrals = contents.location.found.filename().native().starts_with("consolidated");
  declared.emplace(
      is_mistrals ? declared.begin() : declared.end(), formats::params_entry,
      in_params.empty() && formats::config_has(params, "quantization") ? params : in_params);
  for (const auto& [entry, json] : declared) {
    if (!json.empty()) {
      return formats::naming(os::checked_name(folder / entry), [&, &json = json] {
        return formats::parse_scheme(json, text_beside(contents, formats::gptq_entry));
      });
    }
  }
  return Scheme();
}

/// The files' own word comes first, as a config may be another variant's.
Scheme declared_scheme(const Contents& contents, std::string_view config) {
  const std::optional<Scheme> own =
      formats::naming(contents.name, [&] { return scheme_in_files(contents); });
  Scheme scheme = own ? *own : scheme_in_folder(contents, config);
  for (const std::string_view type : formats::model_types_in_config(config)) {
    if (scheme.conv1d != Scheme::Conv1d::present) {
      scheme.conv1d =
          formats::has_form(type, "@(gpt2|gpt-sw3|openai-gpt|imagegpt|decision_transformer|clvp*)")
              ? Scheme::Conv1d::present
              : Scheme::Conv1d::absent;
    }
  }
  return scheme;
}

/// Removes the metadata that describes the weights as they were stored.
void remove_markers(Contents& contents, bool has_decoded) {
  for (Metadata* const metadata : {&contents.metadata, &contents.metadata_types}) {
    std::erase_if(*metadata, [&](const auto& entry) {
      const std::string& key = entry.first;
      return key == formats::quantization_key || key == formats::comfy_layers_key ||
             key.starts_with(formats::original_shape_prefix) ||
             (has_decoded && (key == "general.file_type" || key == "general.quantization_version" ||
                              key == "quantization_format"));
    });
  }
}

std::string_view name_of_packed(const Contents& contents, const formats::FoundWeight& found) {
  using detail::Codec;
  const detail::Quantised& weight = found.quantised;
  const TensorInfo& codes = contents.tensors[found.tensor];
  if (codes.encoding().has_scales) {
    return codes.encoding().name;
  }
  if (weight.table.cell_bytes != 0) {
    return contents.numbers.contains(codes.name + ".quant_state.bitsandbytes__fp4") ? "fp4" : "nf4";
  }
  if (weight.codec == Codec::e2m1 || weight.codec == Codec::table4) {
    return weight.scale_type == detail::ScaleType::e8m0 ? "mxfp4" : "nvfp4";
  }
  if (weight.codec == Codec::e4m3 || weight.codec == Codec::e5m2) {
    return "fp8";
  }
  return weight.codec == Codec::uint4 || weight.codec == Codec::awq ? "int4" : "int8";
}

std::string read_small_tensor(const Contents& contents, std::size_t tensor) {
  ReadRanges ranges(contents);
  ranges.add(elements_in_file(contents, tensor));
  const OpenSources sources(ranges, false);
  std::string bytes(contents.tensors[tensor].nbytes, '\0');
  for (const auto& [file, source] : sources.all()) {  // It is one, or none for an empty tensor.
    source->read(bytes.data(), bytes.size(), contents.places[tensor].offset);
  }
  sources.finish();
  return bytes;
}

}  // namespace

std::shared_ptr<const Contents> decoded(const std::shared_ptr<const Contents>& contents) {
  if (contents->is_decoded) {
    return contents;
  }
  if (std::vector<Model> models = models_of(*contents); !models.empty()) {
    for (Model& model : models) {  // Each has a config of its own.
      model.contents = decoded(model.contents);
    }
    return with_models(*contents, models);
  }
  const Contents& all = contents->all();
  // GGUF says all itself, and a config beside it is another file's.
  const bool has_config = all.metadata_types.empty();
  const std::string config = has_config ? text_beside(all, formats::config_entry) : "";
  const Scheme scheme = has_config ? declared_scheme(all, config) : Scheme();
  const formats::ReadTensor read = std::bind_front(read_small_tensor, std::cref(all));
  formats::WeightParts parts(all, read);
  const auto weights = formats::naming(all.name, [&] { return find_weights(parts, scheme); });
  const Encoding& numbers = Encoding::of(formats::dtype_in_config(config).value_or(DType::float32));

  const std::shared_ptr<Contents> result = without_tensors(all);
  result->is_decoded = true;
  remove_markers(*result, !weights.empty());
  result->unread = weights.empty() ? all.unread : "its quantised weights";
  std::vector<bool> is_selected;
  auto weight = weights.begin();
  for (std::size_t at = 0; at < all.tensors.size(); ++at) {
    if (weight != weights.end() && weight->tensor == at) {
      result->add(formats::describe_tensor(weight->name, numbers, weight->layout.shape()),
                  {.layout = weight->layout,
                   .file = all.places[at].file,
                   .quantised = std::make_shared<detail::Quantised>(weight->quantised),
                   .packed_as = name_of_packed(all, *weight)});
      ++weight;
    } else if (!parts.used()[at]) {
      result->add(all.tensors[at], all.places[at]);
    }
    is_selected.resize(result->tensors.size(), contents->numbers.contains(all.tensors[at].name));
  }
  result->number_tensors();
  return narrowed(result, is_selected);
}

}  // namespace tonnage::checkpoint
