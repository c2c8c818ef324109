// Writes the first inputs of each fuzzer, in a subfolder of FOLDER that has its name.
#include <fmt/format.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <tonnage/checkpoint.hpp>

#include "formats/npy.hpp"
#include "io/local_source.hpp"
#include "support/distributed.hpp"
#include "support/zip.hpp"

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
  seeds.add(R"({"_class_name":"P","d":["library","D"],"e":[null,null],"f":Infinity})");
}

void seed_pytorch(Seeds seeds) {
  using namespace std::string_literals;
  const std::string storage = "(U\7storagectorch\nFloatStorage\nU\0011U\3cpuK\6Ntq\1Q";
  const std::string view = storage + "K\1K\2K\2\x86K\1K\2\x86\x89}";
  const std::string tensor = "ctorch._utils\n_rebuild_tensor_v2\n(" + view + "tRq\2";
  const std::vector<std::string> pickles{
      tensor, "ctorch._utils\n_rebuild_tensor_v3\n(" + view + "ctorch\nuint16\n}U\4conj\x89stR",
      "ccollections\nOrderedDict\n)R(X\1\0\0\0a"s + tensor + "K\5](h\2G12345678\x8a\2ab" + storage +
          "eu}b",
      "\x95\0\0\0\0\0\0\0\0\x8c\1m\x8c\1C\x93\x94)\x81\x94}(U\5_selfh\1U\1w"s + tensor +
          "C\1x\x8f(\x88\x90ub",
      "ctorch._tensor\n_rebuild_from_type_v2\n(ctorch._utils\n_rebuild_"
      "parameter\nctorch\nTensor\n" +
          tensor + "\x85}tR"};
  for (const std::string& pickle : pickles) {
    const std::string whole = "\x80\x02" + pickle + '.';
    seeds.add(whole);
    seeds.add("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\3.}." + whole +
              "]U\0011a." + test::fields_of(std::uint64_t{6}) + std::string(24, 'x'));
  }
  const TensorInfo six_numbers{"", DType::int16, {2, 3}};
  const std::string array = formats::lay_out_npy({&six_numbers}, nullptr).header + "123456789012";
  for (const bool deflates : {false, true}) {
    seeds.add(test::zip_of({{"a.npy", array}, {"b/", ""}, {"c.txt", "text"}}, deflates));
    seeds.add(test::zip_of(
        {{"x/data.pkl", tensor + '.'}, {"x/byteorder", "big"}, {"x/data/1", array}}, deflates));
  }
}

/// These name the data files that the fuzzer writes.
void seed_distributed(Seeds seeds) {
  using namespace test::pickled;
  const std::string index = test::distributed_files(test::small_sharded_tensors()).at(".metadata");
  seeds.add(index);
  const std::string path = text("__1_0.distcp");
  for (const auto& [from, to] : std::vector<std::pair<std::string, std::string>>{
           {"TensorStorageMetadata", "BytesStorageMetadata"},
           {"float32", "float4_e2m1fn_x2"},
           {path, text("../" + path.substr(5))},
           {path, path + text("transform_descriptors") + ']' + text("stream.zstd/1") + 'a'},
           {size({3, 6}), tuple({3, 6})}}) {
    seeds.add(std::string(index).replace(index.rfind(from), from.size(), to));
  }
}

void seed_gguf(Seeds seeds) {
  using test::fields_of;
  const auto text = [](const std::string& value) { return fields_of(value.size()) + value; };
  const std::size_t one = 1;
  for (unsigned type = 0; type < 42; ++type) {
    seeds.add("GGUF" + fields_of(3U, one, 3 * one) + text("general.alignment") +
              fields_of(4U, 16U) + text("list") + fields_of(9U, 8U, one) + text("größe") +
              text("split.count") + fields_of(10U, one) + text("w") +
              fields_of(2U, (type < 2 ? 8 : 256) * one, 2 * one, type, 16 * one) +
              std::string(640 + type % 4, 'x'));
  }
}

void seed_schemes(Seeds seeds) {
  using enum DType;
  using Arrays = std::map<std::string, Array>;
  const auto add = [&](std::string_view config, const Arrays& arrays) {
    const std::filesystem::path path = seeds.next();
    const io::SourcePtr file = io::open_local(save(path, arrays).back());
    const std::string bytes = file->read_text(0, file->size());
    std::ofstream(path) << R"({"dtype":"float16","quantization_config":{"quant_method":)" << config
                        << "}}" << '\0' << bytes;
  };
  const auto holding = [](const auto& values, DType dtype) {
    Array array({values.size()}, dtype);
    std::memcpy(array.data(), values.data(), array.nbytes());
    return array;
  };
  add(R"("fp8","weight_block_size":[2,8])",
      {{"a.weight", ones({3, 9}, float8_e4m3fn)}, {"a.weight_scale_inv", ones({2, 2}, float32)}});
  add(R"("mxfp4")",
      {{"a_blocks", ones({2, 3, 1, 16}, uint8)}, {"a_scales", ones({2, 3, 1}, uint8)}});
  add(R"("modelopt","quant_algo":"NVFP4")", {{"weight", ones({2, 8}, uint8)},
                                             {"weight_scale", ones({2, 1}, float8_e4m3fn)},
                                             {"weight_scale_2", ones({}, float32)}});
  const Array groups = holding(std::array{0, 1, 0, 1, 1, 1, 0, 0, 0, 1, 0, 1, 1, 1, 0, 0}, int32);
  const Arrays factors{
      {"qzeros", ones({2, 1}, int32)}, {"scales", ones({2, 8}, float16)}, {"g_idx", groups}};
  for (const auto& [method, shape] : {std::pair{"gptq", Shape{2, 8}}, {"awq", Shape{16, 1}}}) {
    Arrays arrays = factors;
    arrays.emplace("qweight", ones(shape, int32));
    add(fmt::format(R"("{}","bits":4,"group_size":8)", method), arrays);
  }
  add(R"("gptq","bits":4,"group_size":8,"dynamic":{"+:.*":{"bits":8}})",
      {{"qweight", ones({4, 8}, int32)},
       {"qzeros", ones({2, 2}, int32)},
       {"scales", ones({2, 8}, float16)},
       {"g_idx", groups}});
  add(R"("compressed-tensors","config_groups":{"a":{"weights":{"type":"int","num_bits":4,"strategy":"group",
         "group_size":8,"symmetric":false}},"b":{"weights":{"type":"int","num_bits":8,"strategy":"channel"}}})",
      {{"weight_packed", ones({3, 2}, int32)},
       {"weight_shape", holding(std::array{3, 16}, int32)},
       {"weight_scale", ones({3, 2}, bfloat16)},
       {"weight_zero_point", ones({1, 2}, int32)},
       {"weight_g_idx", groups},
       {"b.weight", ones({2, 3}, int8)},
       {"b.weight_scale", ones({2}, float32)}});
  const std::string_view state =
      R"({"shape":[3,5],"blocksize":8,"nested_blocksize":2,"nested_offset":0.5})";
  add(R"("bitsandbytes")", {{"w", ones({8, 1}, uint8)},
                            {"w.absmax", ones({2}, uint8)},
                            {"w.quant_map", ones({16}, float32)},
                            {"w.nested_absmax", ones({1}, float32)},
                            {"w.nested_quant_map", ones({256}, float32)},
                            {"w.quant_state.bitsandbytes__nf4", holding(state, uint8)}});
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
  seed_pytorch(Seeds(folder / "pytorch"));
  seed_distributed(Seeds(folder / "distributed"));
  seed_gguf(Seeds(folder / "gguf"));
  seed_schemes(Seeds(folder / "schemes"));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
