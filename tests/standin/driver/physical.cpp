// Each piece of memory is a file, memory/CARD-SIZE-SERIAL, on which every holder has a shared
// flock. The kernel keeps such a lock while any descriptor or mapping of the open file lasts,
// which is exactly CUDA's rule for when memory is freed. A file that can be locked exclusively
// is therefore free.
//
// No process is notified when a holder dies, so a card's `booked` figure can be too high. The
// figure is recounted only when a request appears not to fit, which keeps allocation cheap.
//
// Files hold each byte XOR the poison. A new, empty file thus reads as poison at no cost.
#include "physical.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <optional>

#include "machine.h"

namespace standin {
namespace {

class File {
 public:
  File(const std::string& path, int flags) : fd(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    require(fd >= 0, errno == ENOENT ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_OPERATING_SYSTEM);
  }
  File(const File&) = delete;
  ~File() { close(fd); }

  bool lock(int operation) const { return TEMP_FAILURE_RETRY(flock(fd, operation)) == 0; }

  const int fd;
};

// Held while files are made, probed or removed.
class BooksLock {
 public:
  BooksLock() { file_.lock(LOCK_EX); }
  // Closing would not unlock if another thread had forked meanwhile.
  ~BooksLock() { file_.lock(LOCK_UN); }

 private:
  File file_{machine_path("machine"), O_RDONLY};
};

std::string path_of(const PhysicalId& id) {
  char name[64];
  snprintf(name, sizeof name, "memory/%ld-%zu-%lu", id.card, id.size, id.serial);
  return machine_path(name);
}

std::optional<PhysicalId> id_of(const std::filesystem::path& path) {
  PhysicalId id{};
  const int count = sscanf(path.filename().c_str(), "%ld-%zu-%lu", &id.card, &id.size, &id.serial);
  if (count != 3 || path != path_of(id)) return std::nullopt;
  return id;
}

// Subtracts the memory from the card's usage if no process holds it. Returns whether it is freed.
bool reap(const PhysicalId& id, const BooksLock&) {
  const std::string path = path_of(id);
  if (access(path.c_str(), F_OK) != 0) return true;
  if (!File(path, O_RDONLY).lock(LOCK_EX | LOCK_NB)) return false;
  unlink(path.c_str());
  machine()->cards[id.card].booked -= id.size;
  return true;
}

void recount(int card, const BooksLock& lock) {
  std::error_code error;
  std::filesystem::directory_iterator files(machine_path("memory"), error);
  require(!error, CUDA_ERROR_OPERATING_SYSTEM);

  size_t used = 0;
  for (const auto& file : files) {
    const std::optional<PhysicalId> id = id_of(file.path());
    if (id && id->card == card && !reap(*id, lock)) used += id->size;
  }
  machine()->cards[card].booked = used;
}

void copy_masked(uint8_t* to, const uint8_t* from, size_t size) {
  const uint8_t poison = machine()->poison;
  for (size_t index = 0; index < size; ++index) to[index] = from[index] ^ poison;
}

}  // namespace

std::shared_ptr<Physical> Physical::create(int card, size_t size) {
  const BooksLock lock;
  Card& state = machine()->cards[card];
  if (size > state.capacity - state.booked) recount(card, lock);
  require(size <= state.capacity - state.booked, CUDA_ERROR_OUT_OF_MEMORY);
  state.booked += size;

  const PhysicalId id{card, size, ++machine()->last_serial};
  const File file(path_of(id), O_RDWR | O_CREAT | O_EXCL);
  fchmod(file.fd, 0666);  // whatever the umask: the machine's processes may have different users
  require(file.lock(LOCK_SH) && ftruncate(file.fd, size) == 0, CUDA_ERROR_OPERATING_SYSTEM);
  return std::make_shared<Physical>(id, file.fd);
}

std::shared_ptr<Physical> Physical::from_descriptor(int fd) {
  std::error_code ignored;
  const auto link = "/proc/self/fd/" + std::to_string(fd);
  const std::optional<PhysicalId> id = id_of(std::filesystem::read_symlink(link, ignored));
  require(id.has_value(), CUDA_ERROR_UNKNOWN);
  return std::make_shared<Physical>(*id, fd);
}

std::shared_ptr<Physical> Physical::from_id(const PhysicalId& id) {
  const BooksLock lock;
  require(!reap(id, lock));
  const File file(path_of(id), O_RDWR);
  file.lock(LOCK_SH);
  return std::make_shared<Physical>(id, file.fd);
}

Physical::Physical(const PhysicalId& id, int fd) : id(id) {
  void* address = mmap(nullptr, id.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  require(address != MAP_FAILED, CUDA_ERROR_OPERATING_SYSTEM);
  madvise(address, id.size, MADV_DONTFORK);  // a forked child must not hold the memory
  bytes_ = static_cast<uint8_t*>(address);
}

Physical::~Physical() {
  munmap(bytes_, id.size);
  try {
    reap(id, BooksLock());
  } catch (CUresult) {
    // Out of descriptors. A recount will find the file.
  }
}

int Physical::export_descriptor() const {
  const File file(path_of(id), O_RDWR);
  file.lock(LOCK_SH);
  const int fd = dup(file.fd);  // inheritable, since CUDA does not promise otherwise
  require(fd >= 0, CUDA_ERROR_OPERATING_SYSTEM);
  return fd;
}

void Physical::read(size_t offset, uint8_t* to, size_t size) const {
  copy_masked(to, bytes_ + offset, size);
}

void Physical::write(size_t offset, const uint8_t* from, size_t size) {
  copy_masked(bytes_ + offset, from, size);
}

void Physical::fill(size_t offset, uint8_t value, size_t size) {
  const uint8_t stored = value ^ machine()->poison;
  // Punching a hole lets a sparse machine clear more memory than the host has.
  const bool whole_pages = (offset | size) % getpagesize() == 0;
  if (stored == 0 && whole_pages && madvise(bytes_ + offset, size, MADV_REMOVE) == 0) return;
  memset(bytes_ + offset, stored, size);
}

bool is_held(const PhysicalId& id) { return !reap(id, BooksLock()); }

size_t free_bytes(int card) {
  const BooksLock lock;
  recount(card, lock);
  return machine()->cards[card].capacity - machine()->cards[card].booked;
}

}  // namespace standin
