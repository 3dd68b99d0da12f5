// A minimal protobuf writer and reader for integer and string fields, which is all lease.cpp needs.
//
// Linking the protobuf library would clash with the copies in PyTorch and in Python's protobuf.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace memlease::protobuf {

inline constexpr int kVarint = 0, kLengthDelimited = 2;

struct Writer {
  std::string bytes;

  Writer& add(int field, std::uint64_t value) { return varint(field << 3 | kVarint).varint(value); }
  Writer& add(int field, std::string_view text) {
    varint(field << 3 | kLengthDelimited).varint(text.size()).bytes += text;
    return *this;
  }

 private:
  Writer& varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
    return *this;
  }
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) {
    while (!bytes.empty()) {
      const std::uint64_t key = varint(bytes), type = key & 7;
      Field field{key >> 3, 0, {}};
      if (type == kVarint) {
        field.number = varint(bytes);
      } else {
        const std::uint64_t size = type == kLengthDelimited ? varint(bytes) : type == 1 ? 8 : 4;
        field.text = bytes.substr(0, size);
        bytes.remove_prefix(field.text.size());
      }
      fields_.push_back(field);
    }
  }

  std::vector<std::string_view> texts(std::uint64_t id) const {
    std::vector<std::string_view> found;
    for (const Field& field : fields_) {
      if (field.id == id) found.push_back(field.text);
    }
    return found;
  }
  std::string_view text(std::uint64_t id) const { return find(id).text; }
  std::uint64_t number(std::uint64_t id) const { return find(id).number; }

 private:
  struct Field {
    std::uint64_t id, number;
    std::string_view text;
  };

  Field find(std::uint64_t id) const {
    for (const Field& field : fields_) {
      if (field.id == id) return field;
    }
    return {};
  }

  static std::uint64_t varint(std::string_view& bytes) {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
      const auto byte = static_cast<std::uint8_t>(bytes.front());
      bytes.remove_prefix(1);
      value |= std::uint64_t{byte & 0x7fu} << shift;
      if (byte < 0x80) break;
    }
    return value;
  }

  std::vector<Field> fields_;
};

}  // namespace memlease::protobuf
