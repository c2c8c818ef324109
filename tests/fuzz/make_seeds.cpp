// Writes the first inputs of each fuzzer, in FOLDER/index, FOLDER/npy and FOLDER/safetensors.
#include <fmt/format.h>

#include <cstdio>
#include <fstream>
#include <tonnage/checkpoint.hpp>

namespace tonnage::fuzz {
namespace {

class Seeds {
 public:
  explicit Seeds(std::filesystem::path folder) : folder_(std::move(folder)) {
    std::filesystem::create_directories(folder_);
  }

  std::filesystem::path next(std::string_view ending = "") {
    return folder_ / fmt::format("seed-{}{}", ++count_, ending);
  }
  void add(std::string_view text) { std::ofstream(next()) << text; }

 private:
  std::filesystem::path folder_;
  int count_ = 0;
};

Array ones(const Shape& shape, DType dtype) {
  Array array(shape, dtype);
  array.storage().fill(1);
  return array;
}

void seed_npy(Seeds seeds) {
  for (const Shape& shape : {Shape{}, Shape{5}, Shape{0, 2}, Shape{2, 3}}) {
    save(seeds.next(".npy"), {{"", ones(shape, DType::float32)}});
  }
  for (const char* descr : {"|b1", "|u1", "i1", ">i2", "<u2", "=i4", ">u4", "<i8", ">u8", ">f2",
                            "<f4", ">f8", ">c8", ">c16", "float32", ">d", "|O", "<V2"}) {
    for (const char* rest : {"False, 'shape': (3, 5)", "True, 'shape': (7, 1, 9, 2)"}) {
      seeds.add(fmt::format("{{'descr': '{}', 'fortran_order': {}, }}\n", descr, rest));
    }
  }
  seeds.add(R"({"shape":(70L,130L),u"fortran_order":True,"descr":"u1"})");
  seeds.add("{'descr': '<f4', 'fortran_order': True, 'shape': (0, 9223372036854775807, 2)}");
  seeds.add("{'descr': [('a', '<i4')], 'fortran_order': False, 'shape': (1,)}");
}

void seed_safetensors(Seeds seeds) {
  save(seeds.next(), {});
  for (const DType dtype : all_dtypes) {
    if (dtype != DType::complex128) {
      save(seeds.next(), {{"a", ones({2, 3}, dtype)}, {"b", ones({}, DType::bfloat16)}},
           {.metadata = {{"format", "pt"}}});
    }
  }
  for (const auto& [dtype, bytes] : {std::pair{"F4", 12},
                                     {"F6_E2M3", 18},
                                     {"F6_E3M2", 18},
                                     {"F8_E8M0", 24},
                                     {"F16", 48},
                                     {"F64", 192}}) {
    seeds.add(fmt::format(R"({{"w":{{"dtype":"{}","shape":[2,3,4],"data_offsets":[0,{}]}}}})",
                          dtype, bytes));
  }
  seeds.add(R"({"b":{"dtype":"I16","shape":[],"data_offsets":[6,8],"x":{"y":[-1,1.5e3,null,true]}},
    "__metadata__":null, "a":{"data_offsets":[0,6],"shape":[6],"dtype":"U8"},
    "":{"dtype":"F32","shape":[0,9223372036854775807],"data_offsets":[6,6]}}  )");
  std::string long_text;
  while (long_text.size() < 2500) {
    long_text += R"(größe \"\\\n\u00e9\ud83d\ude00😀€)";
  }
  seeds.add(fmt::format(R"({{"__metadata__":{{"\u0000":"","long":"{}"}}}})", long_text));
}

/// These name the shards that the index's fuzzer writes.
void seed_index(Seeds seeds) {
  for (const char* map :
       {"", R"("a":"1")", R"("a":"1","b":"1","c":"2")", R"("c":"./2","a":"d//3")",
        R"("a":"1","b":"d/3")", R"("c":"4")", R"("c":"5")", R"("\u0061":"d\/..\/1")"}) {
    seeds.add(fmt::format(R"({{"metadata":{{"total_size":15}},"weight_map":{{{}}}}})", map));
  }
  seeds.add(
      "\xEF\xBB\xBF{\r\n\t\"weight_map\": {\"c\": \"2\"},\r\n"
      R"("metadata": {"format":"é","a":-1,"b":1.5e3,"c":true,"d":null,"e":[{"f":1}]}, "x":[]})");
  seeds.add(fmt::format(R"({{"metadata":{{"long":"{:é<700}"}},"weight_map":{{"a":"1"}}}})", ""));
}

}  // namespace
}  // namespace tonnage::fuzz

int main(int argc, char** argv) try {
  using tonnage::fuzz::Seeds;
  if (argc != 2) {
    throw std::invalid_argument("usage: make_seeds FOLDER");
  }
  const std::filesystem::path folder = argv[1];
  seed_index(Seeds(folder / "index"));
  seed_npy(Seeds(folder / "npy"));
  seed_safetensors(Seeds(folder / "safetensors"));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
