// How a model says that its weights are quantised, in terms that don't depend on the tool.
//
// A **form** is one way to store a weight. A **scheme** has a model's forms, and knows which of
// them its config gives to each module.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "encodings/quantised.hpp"

namespace tonnage::formats {

struct Form {
  static Form nvfp4(std::size_t group = 16) {
    return {.bits = 4, .rows = 1, .columns = group, .has_second_scale = true};
  }
  static Form mx(std::size_t bits, std::size_t group = 32) {
    return {.bits = bits, .rows = 1, .columns = group, .bytes_are_exponents = true};
  }

  bool is_float = true;
  std::size_t bits = 8;
  // The numbers that share a scale. 0 stands for all.
  std::size_t rows = 0;
  std::size_t columns = 0;
  bool is_symmetric = true;
  /// NVFP4 has one for the whole weight.
  bool has_second_scale = false;
  /// Whether a scale of uint8 is E8M0.
  bool bytes_are_exponents = false;
  /// Whether a tensor must say which group each column is in.
  bool is_reordered = false;
  /// Whether the weight may be stored unquantised, with scales that are only for later use.
  bool may_be_plain = false;
  /// ComfyUI's layout: scales in cuBLAS's tiles, the high nibble first, and a padded shape.
  bool is_tiled = false;
  /// The shape without the padding. Empty if it isn't stated.
  Shape shape{};
  /// What Tonnage can't decode in this form, such as "weights of 3 bits". Empty if it can.
  std::string obstacle{};

  bool operator==(const Form&) const = default;
};

class Scheme {
 public:
  enum class Method {
    none,
    by_tensors,  // bitsandbytes and gpt-oss, whose tensors say all.
    fp8,
    fbgemm_fp8,
    modelopt,
    compressed_tensors,
    gptq,
    awq,
    comfy,
  };

  /// Whether the model has GPT-2's Conv1D, which quantisers store transposed, as a linear layer.
  enum class Conv1d { unknown, absent, present };

  explicit Scheme(Method of = Method::none) : method(of) {}

  /// Adds a form for the modules that no target names.
  void add(const Form& form);
  /// `target` is a module's name, "re:" and a regular expression, or the name of a class.
  void add(const Form& form, const std::string& target);
  /// Call it after the last `add`. Throws a FormatError if no form can be decoded, or for a pattern
  /// that Tonnage can't match.
  void finish();

  /// The forms that the module may have. A checkpoint doesn't hold its modules' classes, and a
  /// config may name them as they are after loading, so the tensors may have to tell several apart.
  std::vector<Form> forms_for(std::string_view module) const;

  Method method;
  detail::StoredZeros stored_zeros{};
  Conv1d conv1d = Conv1d::unknown;
  /// Whether Tonnage wrote the file, which may have any tensors of the model's beside a weight.
  bool is_own = false;
  /// Whether ModelOpt prepared the file for another runtime, perhaps by swizzling or padding NVFP4.
  bool may_be_rearranged = false;

 private:
  using Numbers = std::vector<std::size_t>;
  struct Patterns;

  void add_to(Numbers& numbers, const Form& form);
  const Numbers* numbers_by_name(std::string_view module) const;

  /// No two are equal.
  std::vector<Form> forms_;
  std::map<std::string, Numbers, std::less<>> by_name_;
  std::map<std::string, Numbers> by_pattern_;
  Numbers for_others_;
  std::shared_ptr<const Patterns> patterns_;
};

/// Throws the FormatError for a model that is quantised with `obstacle`.
[[noreturn]] void refuse_scheme(std::string_view obstacle);

}  // namespace tonnage::formats
