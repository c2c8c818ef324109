// A diffusers pipeline as one checkpoint.
//
// Its folder has a model_index.json, which names a subfolder for each component. A component that
// has weights is a model's folder like any other, and is opened, decoded and saved as one. The
// pipeline lists the tensors of them all as "component.name", so the option `key` picks one.
#pragma once

#include "checkpoint/contents.hpp"

namespace tonnage::checkpoint {

/// Opens the components that `location` lists, or only the one that the option `key` names.
Contents open_pipeline(Location location, const io::Source& index, const OpenOptions& options);

/// A pipeline's models, in order, each with only the tensors that are selected. Empty for any
/// other checkpoint.
std::vector<Model> models_of(const Contents& contents);

/// The same pipeline, made of other listings of its models' files.
std::shared_ptr<const Contents> with_models(const Contents& pipeline,
                                            const std::vector<Model>& models);

}  // namespace tonnage::checkpoint
