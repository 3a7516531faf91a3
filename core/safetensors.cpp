#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include <widegrad/core/json.h>
#include <widegrad/core/safetensors.h>
#include <widegrad/core/text.h>

namespace wg {
namespace {

static_assert(std::endian::native == std::endian::little, "files are read and written as little-endian");

struct StoredType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype;
};

constexpr StoredType kStoredTypes[] = {{"F32", 32, DType::fp32},
                                       {"BF16", 16, DType::bf16},
                                       {"F16", 16, DType::fp16},
                                       {"F64", 64, DType::fp64},
                                       {"I64", 64, DType::int64},
                                       {"I32", 32, DType::int32},
                                       {"I16", 16, DType::int16},
                                       {"U8", 8, DType::uint8},
                                       {"I8", 8, DType::int8},
                                       {"BOOL", 8},
                                       {"U16", 16},
                                       {"U32", 32},
                                       {"U64", 64},
                                       {"C64", 64},
                                       {"F8_E4M3", 8},
                                       {"F8_E5M2", 8},
                                       {"F8_E4M3FNUZ", 8},
                                       {"F8_E5M2FNUZ", 8},
                                       {"F8_E8M0", 8},
                                       {"F6_E2M3", 6},
                                       {"F6_E3M2", 6},
                                       {"F4", 4}};

constexpr std::string_view kMetadataKey = "__metadata__";

/// Tensors move between a file and a device in pieces of this many elements, which bounds the extra memory.
constexpr int64_t kTransferElements = int64_t{4} << 20;

StoredTensor parse_stored_tensor(const Json& entry, std::span<const std::byte> data) {
  const auto name = entry.get<std::string>("dtype");
  const auto* type = std::ranges::find(kStoredTypes, name, &StoredType::name);
  if (type == std::end(kStoredTypes))
    entry.reject(fmt::format("has the unknown dtype \"{}\"", excerpt(name)));

  std::vector<int64_t> sizes;
  int64_t bits = type->bits;
  for (const Json& size : entry["shape"].elements()) {
    sizes.push_back(size.as_integer(0, INT64_MAX));
    // A zero is left out, or it would hide sizes whose strides overflow.
    if (__builtin_mul_overflow(bits, std::max<int64_t>(sizes.back(), 1), &bits)) {
      entry.reject("has a shape too large to exist");
    }
  }
  if (sizes.size() > kMaxRank) entry.reject(fmt::format("has more than {} dimensions, the limit", kMaxRank));
  const Shape shape(sizes);
  if (shape.numel() == 0) bits = 0;

  const std::vector<Json> offsets = entry["data_offsets"].elements();
  if (offsets.size() != 2) entry.reject("needs two data_offsets");
  const int64_t begin = offsets[0].as_integer(0, INT64_MAX), end = offsets[1].as_integer(begin, INT64_MAX);
  if (bits % 8 != 0 || end - begin != bits / 8) {
    entry.reject(
        fmt::format("has {} bytes, but {} of shape {} needs {}", end - begin, name, shape, bits / 8));
  }
  if (end > std::ssize(data)) {
    entry.reject(
        fmt::format("ends at byte {} of the data, which has only {}: the file is truncated; copy it again",
                    end, data.size()));
  }
  return {name, type->dtype, shape, data.subspan(begin, end - begin)};
}

void require_exact_cover(const std::map<std::string, StoredTensor>& tensors, std::span<const std::byte> data,
                         std::string_view source) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> parts;
  parts.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    parts.emplace_back(tensor.bytes.data() - data.data(), tensor.bytes.size(), name);
  }
  std::ranges::sort(parts);
  int64_t covered = 0;
  for (const auto& [begin, size, name] : parts) {
    WG_REQUIRE(begin == covered, "{}: tensor \"{}\" starts at byte {} of the data, not {}: {}", source,
               excerpt(name), begin, covered, begin < covered ? "tensors overlap" : "there is a hole");
    covered += size;
  }
  WG_REQUIRE(covered == std::ssize(data), "{}: has {} bytes after its last tensor", source,
             std::ssize(data) - covered);
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : file_(path) {
  const std::string source = path.string();
  const std::string_view bytes = as_text(file_.bytes());
  uint64_t header_size = 0;
  if (bytes.size() <= sizeof header_size || bytes[sizeof header_size] != '{') {
    require_unpacked(bytes, source);
    refuse("{}: is not a safetensors file: its {} bytes do not start with a header", source, bytes.size());
  }
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  WG_REQUIRE(header_size <= kMaxJsonBytes, "{}: claims a header of {} bytes, over the limit of {}", source,
             header_size, kMaxJsonBytes);
  WG_REQUIRE(header_size <= bytes.size() - sizeof header_size,
             "{}: has {} bytes, too few for its header of {}: the file is truncated; copy it again", source,
             bytes.size(), header_size);

  const Json header = Json::parse(bytes.substr(sizeof header_size, header_size), source);
  const auto data = file_.bytes().subspan(sizeof header_size + header_size);
  for (const auto& [name, entry] : header.members()) {
    if (name != kMetadataKey) {
      tensors_[name] = parse_stored_tensor(entry, data);
    } else if (!entry.is_null()) {
      for (const auto& [key, value] : entry.members()) metadata_[key] = value.as<std::string>();
    }
  }
  require_exact_cover(tensors_, data, source);
}

const StoredTensor& SafetensorsReader::at(const std::string& name) const {
  const auto found = tensors_.find(name);
  WG_REQUIRE(found != tensors_.end(), "{}: has no tensor \"{}\"", file_.path().string(), excerpt(name));
  return found->second;
}

Tensor SafetensorsReader::read(const std::string& name, std::optional<DType> dtype, Device device) const {
  const StoredTensor& stored = at(name);
  Tensor out = Tensor::empty(stored.shape, dtype.value_or(stored.dtype.value_or(DType::uint8)), device);
  read_into(out, name);
  return out;
}

void SafetensorsReader::read_into(const Tensor& out, const std::string& name, int64_t first) const {
  const StoredTensor& stored = at(name);
  const std::string source = file_.path().string();
  if (!stored.dtype) {
    refuse("{}: tensor \"{}\" is {}, which Widegrad cannot read; save it as F32, BF16 or F16", source,
           excerpt(name), stored.stored_dtype);
  }
  WG_REQUIRE(out.defined() && out.is_contiguous(),
             "{}: reading \"{}\" needs a contiguous destination, got {}", source, excerpt(name),
             describe(out));
  WG_REQUIRE(first >= 0 && first <= stored.shape.numel() - out.numel(),
             "{}: tensor \"{}\" of shape {} does not have {} elements from number {} on", source,
             excerpt(name), stored.shape, out.numel(), first);
  const DType dtype = *stored.dtype;
  const Tensor flat = out.view({out.numel()});
  for (int64_t done = 0; done < flat.numel(); done += kTransferElements) {
    const int64_t count = std::min(kTransferElements, flat.numel() - done);
    const auto bytes = stored.bytes.subspan((first + done) * size_of(dtype), count * size_of(dtype));
    const Tensor piece = flat.slice(0, done, done + count);
    if (out.device().is_cpu() && out.dtype() == dtype) {
      std::memcpy(piece.mutable_bytes(), bytes.data(), bytes.size());
    } else {
      piece.copy_from(Tensor::from_bytes(bytes, dtype, {count}, out.dtype()));
    }
    file_.release(bytes);
  }
  file_.require_unchanged();
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorSpec> specs,
                                     const Metadata& metadata)
    : file_(path), specs_(std::move(specs)) {
  Json::Members members;
  if (!metadata.empty()) members.emplace_back(kMetadataKey, metadata);
  std::set<std::string_view> names = {kMetadataKey};
  int64_t offset = 0;
  for (const auto& [name, dtype, shape] : specs_) {
    WG_REQUIRE(names.insert(name).second && !find_invalid_utf8(name),
               "{}: the tensor name \"{}\" is used twice or is not UTF-8", path.string(), excerpt(name));
    const int64_t end = offset + shape.numel() * size_of(dtype);
    members.emplace_back(
        name, Json::object({{"dtype", std::ranges::find(kStoredTypes, dtype, &StoredType::dtype)->name},
                            {"shape", std::vector(shape.begin(), shape.end())},
                            {"data_offsets", std::vector{offset, end}}}));
    offset = end;
  }
  std::string header = Json::object(members).dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t header_size = header.size();
  WG_REQUIRE(header_size <= kMaxJsonBytes, "{}: its header would be over the limit of {} bytes",
             path.string(), kMaxJsonBytes);
  append(std::as_bytes(std::span(&header_size, 1)));
  append(as_bytes(header));
  skip_complete();
}

void SafetensorsWriter::append(std::span<const std::byte> bytes) {
  file_.write(bytes);
  checksum_.add(bytes);
}

void SafetensorsWriter::skip_complete() {
  for (; current_ < specs_.size() && written_ == specs_[current_].shape.numel(); ++current_) written_ = 0;
}

void SafetensorsWriter::write(const Tensor& piece) {
  const int64_t count = piece.numel();
  if (count == 0) return;
  WG_REQUIRE(current_ < specs_.size(), "safetensors: got {} after the last tensor", describe(piece));
  const TensorSpec& spec = specs_[current_];
  WG_REQUIRE(piece.is_contiguous() && piece.dtype() == spec.dtype && count <= spec.shape.numel() - written_,
             "safetensors: \"{}\" needs up to {} more contiguous elements of {}, got {}", spec.name,
             spec.shape.numel() - written_, spec.dtype, describe(piece));
  const Tensor flat = piece.view({count});
  for (int64_t done = 0; done < count; done += kTransferElements) {
    const Tensor host = flat.slice(0, done, std::min(done + kTransferElements, count)).to(Device::cpu());
    append({host.bytes(), static_cast<size_t>(host.nbytes())});
  }
  written_ += count;
  skip_complete();
}

std::string SafetensorsWriter::commit() {
  WG_REQUIRE(current_ == specs_.size(), "safetensors: \"{}\" was declared but not written in full",
             specs_[current_].name);
  file_.commit();
  return checksum_.hex();
}

std::string save_safetensors(const std::filesystem::path& path, const std::map<std::string, Tensor>& tensors,
                             const Metadata& metadata) {
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) specs.push_back({name, tensor.dtype(), tensor.shape()});
  // With the widest dtypes first, every tensor is aligned.
  std::ranges::stable_sort(specs, std::greater(), [](const TensorSpec& spec) { return size_of(spec.dtype); });
  SafetensorsWriter writer(path, specs, metadata);
  for (const TensorSpec& spec : specs) writer.write(tensors.at(spec.name));
  return writer.commit();
}

}  // namespace wg
