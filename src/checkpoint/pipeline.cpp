#include "checkpoint/pipeline.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tonnage/interop/text.hpp>

#include "checkpoint/open.hpp"

namespace tonnage::checkpoint {
namespace {

/// Lists a model's tensors and metadata in the pipeline, under the model's name.
void add_model(Contents& pipeline, Model model) {
  const Contents& own = *model.contents;
  const std::string start = model.name + '.';
  for (std::size_t at = 0; at < own.tensors.size(); ++at) {
    pipeline.add(own.tensors[at], own.places[at]);
    pipeline.tensors.back().name.insert(0, start);
  }
  for (const auto member : {&Contents::metadata, &Contents::metadata_types}) {
    for (const auto& [key, value] : own.*member) {
      (pipeline.*member)[start + key] = value;
    }
  }
  for (const auto& [name, what, kind] : own.left_out) {
    pipeline.left_out.push_back({start + name, what, kind});
  }
  pipeline.is_decoded = own.is_decoded;
  pipeline.unread = "the names that its readers look for";
  pipeline.models.push_back(std::move(model));
}

/// As in diffusers, a component that lacks the variant gives its default weights. They then stand
/// for that variant, so that a save of them never replaces the default.
Contents open_model(const Location& pipeline, const Component& component, OpenOptions options) {
  const std::string variant = options.variant;
  options.variant = component.has_variant ? variant : "";
  // Only a slash at its end tells a web server's folder from a file.
  const std::string folder = component.name + (pipeline.store->is_local() ? "" : "/");
  Contents model = open_component({pipeline.store, pipeline.found.parent_path() / folder}, options);
  if (Name& name = model.location.name; !variant.empty() && !component.has_variant) {
    if (!name.variant.empty()) {
      throw FormatError(fmt::format("{}: this component has neither the variant {} nor a default",
                                    model.name, detail::quote(variant)));
    }
    name.variant = variant;
    model.location.variant_was_asked = true;
  }
  return model;
}

Contents open_model_of_key(const Location& pipeline, const std::string& name, OpenOptions options) {
  std::vector<std::string> models;
  for (const Component& component : pipeline.components) {
    if (component.has_weights && (options.key + '.').starts_with(component.name + '.')) {
      options.key.erase(0, component.name.size() + 1);
      return open_model(pipeline, component, options);
    }
    if (component.has_weights) {
      models.push_back(detail::printable(component.name));
    }
  }
  throw ValueError(
      fmt::format("{}: no tensor lies under the key {}; this pipeline has weights in {}", name,
                  detail::quote(options.key), fmt::join(models, ", ")));
}

}  // namespace

Contents open_pipeline(Location location, const io::Source& index, const OpenOptions& options) {
  if (!options.key.empty()) {
    return open_model_of_key(location, index.name(), options);
  }
  OpenOptions of_model = options;
  of_model.only.reset();  // Its patterns are for the pipeline's names.
  Contents pipeline;
  pipeline.name = index.name();
  auto& [files, sources] = *pipeline.opened;
  for (const Component& component : location.components) {
    if (!component.has_weights) {
      continue;
    }
    Contents model = open_model(location, component, of_model);
    // The models number their sources as the pipeline does, so a place means the same in both.
    for (formats::Place& place : model.places) {
      if (place.joined) {
        throw FormatError(model.name + ": a distributed checkpoint opens only alone; give key");
      }
      place.file += sources.size();
    }
    model.opened->sources.insert(model.opened->sources.begin(), sources.begin(), sources.end());
    sources = model.opened->sources;
    std::ranges::copy(model.files(), std::back_inserter(files));
    std::ranges::copy(model.location.warnings, std::back_inserter(location.warnings));
    add_model(pipeline, {component.name, std::make_shared<const Contents>(std::move(model))});
  }
  if (location.store->has_replaced(index)) {
    throw StateError(pipeline.name + ": a save replaced this pipeline while it was being opened");
  }
  location.found = location.store->absolute(location.found);
  pipeline.location = std::move(location);
  pipeline.number_tensors();
  return pipeline;
}

std::vector<Model> models_of(const Contents& contents) {
  std::vector<Model> models = contents.all().models;
  for (auto& [name, model] : models) {
    std::vector<bool> is_selected;
    for (const TensorInfo& tensor : model->tensors) {
      is_selected.push_back(contents.numbers.contains(name + '.' + tensor.name));
    }
    model = narrowed(model, is_selected);
  }
  return models;
}

std::shared_ptr<const Contents> with_models(const Contents& pipeline,
                                            const std::vector<Model>& models) {
  const auto result = std::make_shared<Contents>();
  result->name = pipeline.name;
  result->location = pipeline.location;
  result->opened = pipeline.opened;
  std::vector<bool> is_selected;
  for (const auto& [name, model] : models) {
    for (const TensorInfo& tensor : model->all_tensors()) {
      is_selected.push_back(model->numbers.contains(tensor.name));
    }
    add_model(*result, {name, model->whole ? model->whole : model});
  }
  result->number_tensors();
  return narrowed(result, is_selected);
}

}  // namespace tonnage::checkpoint
