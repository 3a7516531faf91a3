// A file is a series of TFRecords, each holding one Event message. So few fields are needed that they are
// encoded here, without the protobuf library.
#include <chrono>

#include <widegrad/apps/run/tensorboard.h>
#include <widegrad/core/file.h>

namespace wg::train {
namespace {

// Field numbers in TensorFlow's event.proto and summary.proto.
constexpr int kEventWallTime = 1, kEventStep = 2, kEventFileVersion = 3, kEventSummary = 5,
              kEventSessionLog = 7;
constexpr int kSummaryValue = 1, kValueTag = 1, kValueFloat = 2, kSessionStatus = 1, kSessionStarted = 1;

template <class T>
std::string little_endian(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string proto_varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
  return bytes + static_cast<char>(value);
}

std::string proto_integer(int field, int64_t value) { return proto_varint(field << 3) + proto_varint(value); }
std::string proto_double(int field, double value) {
  return proto_varint(field << 3 | 1) + little_endian(value);
}
std::string proto_float(int field, float value) {
  return proto_varint(field << 3 | 5) + little_endian(value);
}
std::string proto_bytes(int field, const std::string& bytes) {
  return proto_varint(field << 3 | 2) + proto_varint(bytes.size()) + bytes;
}

/// `bytes` followed by their CRC-32C, masked as TFRecord does.
std::string with_record_crc(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78U : 0);
  }
  crc = ~crc;
  return bytes + little_endian<uint32_t>((crc >> 15 | crc << 17) + 0xa282ead8U);
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// TensorBoard reads the files of a folder in the order of their names.
std::filesystem::path new_event_path(const std::filesystem::path& folder) {
  make_folder(folder);
  return folder / fmt::format("events.out.tfevents.{:.6f}.widegrad", unix_seconds());
}

}  // namespace

EventFile::EventFile(const std::filesystem::path& folder, int64_t first_step)
    : file_(new_event_path(folder), 0) {
  write_event(0, proto_bytes(kEventFileVersion, "brain.Event:2"));
  write_event(first_step, proto_bytes(kEventSessionLog, proto_integer(kSessionStatus, kSessionStarted)));
}

void EventFile::record(const StepMetrics& metrics) {
  std::string summary;
  for (const auto& [name, value] : named_values(metrics)) {
    summary += proto_bytes(
        kSummaryValue, proto_bytes(kValueTag, name) + proto_float(kValueFloat, static_cast<float>(value)));
  }
  write_event(metrics.step, proto_bytes(kEventSummary, summary));
}

void EventFile::write_event(int64_t step, const std::string& payload) {
  const std::string event =
      proto_double(kEventWallTime, unix_seconds()) + proto_integer(kEventStep, step) + payload;
  file_.append(with_record_crc(little_endian<uint64_t>(event.size())) + with_record_crc(event));
}

}  // namespace wg::train
