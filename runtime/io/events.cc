// TensorBoard's files: records with checksums, each a protocol buffer of the type Event.
#include <freshet/events.h>

#include <bit>
#include <chrono>
#include <filesystem>

#include "core/tensor/message.h"
#include "core/tensor/utf8.h"
#include "runtime/io/output_file.h"

namespace freshet {

using namespace internal;

namespace {

// The numbers of the fields, in Event and in what it holds.
constexpr int kWallTime = 1;
constexpr int kStep = 2;
constexpr int kFileVersion = 3;
constexpr int kSummary = 5;
constexpr int kSessionLog = 7;
constexpr int kValueOfSummary = 1;
constexpr int kTagOfValue = 1;
constexpr int kNumberOfValue = 2;
constexpr int kStatusOfLog = 1;
constexpr int kStarted = 1;

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

std::string integer_field(int number, std::int64_t value) {
  return varint(number << 3) + varint(value);
}
std::string field(int number, double value) { return varint((number << 3) | 1) + bytes_of(value); }
std::string field(int number, float value) { return varint((number << 3) | 5) + bytes_of(value); }
std::string field(int number, const std::string& bytes) {
  return varint((number << 3) | 2) + varint(bytes.size()) + bytes;
}

/// The bytes, and then their CRC-32C, rotated and offset as the format wants it.
std::string checked(const std::string& bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) != 0 ? 0x82f63b78U : 0);
  }
  return bytes + bytes_of<std::uint32_t>(std::rotr(~crc, 15) + 0xa282ead8U);
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

EventWriter::EventWriter(const std::string& folder, std::int64_t first_step) {
  make_folder(folder);
  // TensorBoard reads a folder's files in the order of their names.
  path_ = std::filesystem::path(folder) /
          message("events.out.tfevents.{}.{}", std::to_string(now()), unique_suffix());
  file_ = std::make_shared<OutputFile>(path_, path_);
  write(0, field(kFileVersion, std::string("brain.Event:2")));
  write(first_step, field(kSessionLog, integer_field(kStatusOfLog, kStarted)));
}

void EventWriter::scalar(const std::string& tag, double value, std::int64_t step) const {
  write(step, field(kSummary,
                    field(kValueOfSummary, field(kTagOfValue, valid_utf8(tag)) +
                                               field(kNumberOfValue, static_cast<float>(value)))));
}

void EventWriter::write(std::int64_t step, const std::string& fields) const {
  const std::string event = field(kWallTime, now()) + integer_field(kStep, step) + fields;
  const std::string record = checked(bytes_of<std::uint64_t>(event.size())) + checked(event);
  file_->write(std::as_bytes(std::span(record)));
}

}  // namespace freshet
