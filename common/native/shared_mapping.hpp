// A writable mapping of a memfd that other processes change at the same time.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <system_error>

namespace memlease {

using AtomicWord = std::atomic<std::uint64_t>;
static_assert(AtomicWord::is_always_lock_free);

class SharedMapping {
 public:
  SharedMapping(int fd, std::size_t size, bool populate = false) : size_(size) {
    const int flags = MAP_SHARED | (populate ? MAP_POPULATE : 0);
    void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
    if (address == MAP_FAILED) throw std::system_error(errno, std::generic_category());
    bytes_ = static_cast<char*>(address);
  }
  ~SharedMapping() { munmap(bytes_, size_); }
  SharedMapping(const SharedMapping&) = delete;
  SharedMapping& operator=(const SharedMapping&) = delete;

  std::size_t size() const { return size_; }

  template <typename T>
  T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(bytes_ + offset);
  }

 private:
  char* bytes_;
  std::size_t size_;
};

}  // namespace memlease
