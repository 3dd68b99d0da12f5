// Finds out whether this process has written to a copy-on-write mapping of shared memory.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <iterator>

#include "hooks.hpp"

namespace memlease {
namespace {

// The bits of an entry of /proc/self/pagemap.
constexpr std::uint64_t kPresent = 1ULL << 63;
constexpr std::uint64_t kSwapped = 1ULL << 62;
constexpr std::uint64_t kFileBacked = 1ULL << 61;

// The GIL guards these. Opening the file costs more than reading it, so it stays open.
int pagemap = -1;
struct stat identity;

// Returns false if the program has closed the descriptor, whose number may have been reused.
bool is_open() {
  struct stat now;
  return pagemap >= 0 && fstat(pagemap, &now) == 0 && now.st_dev == identity.st_dev &&
         now.st_ino == identity.st_ino;
}

void forget_parent() {
  if (is_open()) close(pagemap);
  pagemap = -1;
}

}  // namespace

std::optional<bool> has_private_pages(std::uintptr_t address, std::size_t size) {
  if (!is_open()) {
    pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (pagemap < 0 || fstat(pagemap, &identity) < 0) return std::nullopt;
  }
  static const std::size_t page = sysconf(_SC_PAGESIZE);
  std::uint64_t entries[1024];
  const std::size_t end = size ? (address + size - 1) / page + 1 : 0;
  for (std::size_t first = address / page; first < end; first += std::size(entries)) {
    const std::size_t count = std::min(end - first, std::size(entries));
    const ssize_t bytes = count * sizeof *entries;
    if (pread(pagemap, entries, bytes, first * sizeof *entries) != bytes) return std::nullopt;
    const auto is_private = [](std::uint64_t entry) {
      return entry & (kPresent | kSwapped) && !(entry & kFileBacked);
    };
    if (std::any_of(entries, entries + count, is_private)) return true;
  }
  return false;
}

void bind_pagemap(nb::module_& module) {
  pthread_atfork(nullptr, nullptr, forget_parent);
  module.def("has_private_pages", has_private_pages);
}

}  // namespace memlease
