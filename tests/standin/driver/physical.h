// Device memory, and the capacity that all processes draw it from.
#pragma once

#include <cstdint>
#include <memory>

namespace standin {

// Names one piece of memory throughout the machine.
struct PhysicalId {
  int64_t card;
  size_t size;
  uint64_t serial;
};

// This process's hold on a piece of memory. It takes no descriptor.
class Physical {
 public:
  static std::shared_ptr<Physical> create(int card, size_t size);
  static std::shared_ptr<Physical> from_descriptor(int fd);
  static std::shared_ptr<Physical> from_id(const PhysicalId& id);

  Physical(const PhysicalId& id, int fd);
  Physical(const Physical&) = delete;
  ~Physical();

  // A new descriptor, which holds the memory by itself.
  int export_descriptor() const;

  void read(size_t offset, uint8_t* to, size_t size) const;
  void write(size_t offset, const uint8_t* from, size_t size);
  void fill(size_t offset, uint8_t value, size_t size);

  const PhysicalId id;

 private:
  uint8_t* bytes_;
};

// Whether any process, or any descriptor in flight, still holds this memory.
bool is_held(const PhysicalId& id);

size_t free_bytes(int card);

}  // namespace standin
