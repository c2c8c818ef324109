#include "checkpoint/conversion.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/text.hpp>
#include <unordered_map>

#include "checkpoint/patterns.hpp"

namespace tonnage::checkpoint {
namespace {

using Words = std::initializer_list<std::string_view>;

bool has_any(std::string_view text, Words words) {
  return std::any_of(words.begin(), words.end(), [&](std::string_view word) {
    return text.find(word) != std::string_view::npos;
  });
}

bool is_any(std::string_view text, Words words) {
  return std::find(words.begin(), words.end(), text) != words.end();
}

bool is_wide_float(DType dtype) { return detail::is_real_float(dtype) && element_size(dtype) > 1; }

/// "a.b.weight" is the leaf "weight" of the module "a.b".
struct Path {
  std::string_view module;
  std::string_view leaf;
};

Path split_name(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? Path{{}, name}
                                       : Path{name.substr(0, dot), name.substr(dot + 1)};
}

/// Whether the tensor holds a quantised weight's codes. Wide integers are often indices, so they
/// count only under a weight's name.
bool is_packed(const TensorInfo& tensor, std::string_view leaf) {
  if (element_size(tensor.dtype) == 1) {
    return tensor.dtype != DType::bool_;
  }
  return !detail::traits(tensor.dtype).is_float() &&
         has_any(leaf, {"weight", "_packed", "qzeros", "g_idx", "W_q", "codes", "trellis"});
}

/// Whether a leaf beside packed data is needed to decode it, or to quantise its activations.
bool is_state(std::string_view leaf) {
  return has_any(leaf, {"scale", "zero", "absmax", "amax", "quant_", "codebook", "offset"}) ||
         is_any(leaf, {"biases", "SCB", "_shift", "suh", "svh"});
}

/// Whether a leaf is named as only a quantised weight's state is. That weight may be in another
/// file.
bool is_state_anywhere(const Path& path) {
  return has_any(path.leaf, {"weight_scale", "_scale_inv", "global_scale", "zero_point"}) ||
         is_any(path.leaf, {"input_scale", "output_scale", "scale_weight", "scale_input", "SCB"}) ||
         (!path.module.empty() && is_any(path.leaf, {"scales", "biases"}));
}

/// What the tensors of one module show.
struct Module {
  bool has_packed = false;
  bool has_float_weight = false;
  /// bitsandbytes lists a weight's state beneath its name, and stores the weight under any dtype.
  bool is_packed_weight = false;
};

class Siblings {
 public:
  explicit Siblings(std::span<const TensorInfo> tensors) {
    for (const TensorInfo& tensor : tensors) {
      const auto [name, leaf] = split_name(tensor.name);
      Module& module = modules_[name];
      module.has_packed |= is_packed(tensor, leaf);
      module.has_float_weight |= leaf == "weight" && is_wide_float(tensor.dtype);
      module.is_packed_weight |=
          is_any(leaf, {"absmax", "quant_map", "nested_absmax", "nested_quant_map"});
      if (const Path above = split_name(name); above.leaf == "quant_state") {
        modules_[above.module].is_packed_weight = true;
      }
    }
  }

  bool belongs_to_quantised_weight(const TensorInfo& tensor) const {
    const Path path = split_name(tensor.name);
    const Module& module = modules_.at(path.module);
    const auto beneath = modules_.find(tensor.name);
    return (beneath != modules_.end() && beneath->second.is_packed_weight) ||
           ((module.has_packed || module.is_packed_weight) && is_state(path.leaf)) ||
           (path.module.ends_with("_quantizer") &&
            is_state(path.leaf)) ||  // As ModelOpt names them.
           (!module.has_float_weight && is_state_anywhere(path)) ||
           is_any(path.leaf, {"q_scale", "k_scale", "v_scale", "kv_scale"});  // Of an fp8 cache.
  }

 private:
  std::unordered_map<std::string_view, Module> modules_;
};

/// Whether more than half of the stored bytes are numbers of 16 bits or fewer. `places` may be
/// empty.
bool is_mostly_narrow(std::span<const TensorInfo> tensors, std::span<const formats::Place> places) {
  std::uint64_t narrow = 0;
  std::uint64_t wide = 0;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const TensorInfo& tensor = tensors[at];
    if (!places.empty() && places[at].quantised) {
      narrow += places[at].quantised->stored_bytes();
    } else if (tensor.dtype != DType::bool_) {  // Masks say nothing of a model's precision.
      const bool is_narrow =
          element_size(tensor.dtype) <= 2 || is_packed(tensor, split_name(tensor.name).leaf);
      (is_narrow ? narrow : wide) += tensor.nbytes;
    }
  }
  return narrow > wide;
}

}  // namespace

std::vector<DType> choose_dtypes(std::span<const TensorInfo> tensors, std::optional<DType> dtype,
                                 const std::vector<std::string>& keep,
                                 std::span<const TensorInfo> all) {
  if (dtype && !detail::is_real_float(*dtype)) {
    throw TypeError(
        fmt::format("a checkpoint converts to a float dtype, and {} is not one", name(*dtype)));
  }
  const Siblings siblings(dtype ? all : all.first(0));
  const std::vector<bool> is_kept = match(tensors, keep).tensors;
  // fp8 is too coarse for biases and norms, which take next to no room.
  const std::size_t least_axes = dtype && element_size(*dtype) == 1 ? 2 : 1;
  std::vector<DType> dtypes;
  dtypes.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) {
    const bool converts = dtype && is_wide_float(tensor.dtype) &&
                          tensor.shape.size() >= least_axes &&
                          !siblings.belongs_to_quantised_weight(tensor) && !is_kept[dtypes.size()];
    dtypes.push_back(converts ? *dtype : tensor.dtype);
  }
  return dtypes;
}

void check_dtype_count(const Contents& contents, std::span<const DType> dtypes) {
  if (!dtypes.empty() && dtypes.size() != contents.tensors.size()) {
    throw ValueError(fmt::format("{}: {} dtypes are given for {} tensors", contents.name,
                                 dtypes.size(), contents.tensors.size()));
  }
}

std::vector<DType> choose_saved_dtypes(std::span<const TensorInfo> tensors, const Contents* source,
                                       const SaveOptions& options,
                                       std::vector<std::string>& warnings) {
  const Contents* const model = source != nullptr ? &source->all() : nullptr;
  const std::span<const TensorInfo> all = model != nullptr ? model->tensors : tensors;
  std::vector<DType> saved = choose_dtypes(tensors, options.dtype, options.keep, all);
  if (!options.dtype || element_size(*options.dtype) != 2 || options.force ||
      !is_mostly_narrow(all,
                        model != nullptr ? model->places : std::span<const formats::Place>())) {
    return saved;
  }
  std::vector<const TensorInfo*> staying;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const TensorInfo& tensor = tensors[at];
    const bool is_decoded = source != nullptr && source->places[at].quantised;
    if (element_size(tensor.dtype) > element_size(saved[at]) && !is_decoded) {
      saved[at] = tensor.dtype;
      staying.push_back(&tensor);
    }
  }
  if (!staying.empty()) {
    warnings.push_back(fmt::format(
        "tensor {} stays {}{}: the model is mostly in 16 bits or fewer, so that was on purpose; "
        "force (--force in the command) rounds such tensors too",
        detail::quote(staying.front()->name), name(staying.front()->dtype),
        staying.size() > 1 ? fmt::format(", like {} more", staying.size() - 1) : ""));
  }
  return saved;
}

const TensorInfo* find_quantised(std::span<const TensorInfo> tensors) {
  const auto found = std::ranges::find_if(tensors, [](const TensorInfo& tensor) {
    const std::string_view leaf = split_name(tensor.name).leaf;
    return !tensor.encoding().is_plain ||
           (detail::is_real_float(tensor.dtype) && !is_wide_float(tensor.dtype)) ||
           (has_any(leaf, {"weight", "_blocks", "_packed"}) && is_packed(tensor, leaf)) ||
           has_any(leaf, {"weight_scale", "quant_map"});
  });
  return found != tensors.end() ? &*found : nullptr;
}

}  // namespace tonnage::checkpoint
