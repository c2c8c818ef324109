

#include <tonnage/tonnage.hpp>

int main() {
  const tonnage::TypedStorage<float> values{1.5F, -2.5F};
  const tonnage::Storage integers = values.to(tonnage::DType::int8);
  try {
    integers.get(2);
  } catch (const tonnage::IndexError&) {
    return integers.get(1).as<int>() == -2 ? 0 : 1;
  } catch (...) {
  }
  return 1;
}
