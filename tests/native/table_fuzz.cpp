// Runs everything that the daemon does to a table while another process scribbles on it. Nothing
// may crash, hang, or leave its bounds. `make sanitize` runs it.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "directory.hpp"
#include "slab.hpp"

using namespace memlease;

#define CHECK(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()

namespace {

constexpr std::size_t kSize = 16 << 10;
constexpr std::size_t kSlotSize = 128;

int new_memfd() {
  const int fd = memfd_create("table", 0);
  CHECK(fd >= 0 && ftruncate(fd, kSize) == 0);
  return fd;
}

// Mostly changes words that are in use, and often makes them point at the end of the memory.
void scribble(const SharedMapping& memory, std::mt19937_64& random) {
  AtomicWord* word = memory.at<AtomicWord>(random() % (kSize / 8) * 8);
  for (int tries = 0; tries < 8 && !*word; ++tries) {
    word = memory.at<AtomicWord>(random() % (kSize / 8) * 8);
  }
  const std::uint64_t near_the_end = (*word & 0xFFFFULL << 48) | (kSize - random() % 400);
  const std::uint64_t choices[] = {*word ^ 1ULL << random() % 64, random(), near_the_end, 0, ~0ULL};
  *word = choices[random() % std::size(choices)];
}

void check(const Entry& entry) {
  CHECK(entry.name.size() <= Directory::kMaxName && entry.layout.size() <= Directory::kMaxLayout);
  CHECK(entry.record.size <= Directory::kMaxValue && !std::isnan(entry.record.expires));
  CHECK(entry.record.id >> 63 == 0 && entry.record.version >> 62 == 0);
}

// Returns the number of values that the last sweep found.
std::size_t run(std::uint64_t seed, bool at_once) {
  std::mt19937_64 random(seed);
  const int fds[] = {new_memfd(), new_memfd(), new_memfd(), new_memfd()};
  const SharedMapping exposed[] = {{fds[0], kSize}, {fds[1], kSize}};
  Directory directory(fds[0], kSize), next(fds[2], kSize), restored(fds[3], kSize);
  Slab slab(fds[1], kSize, kSlotSize, false);
  const pid_t vandal = at_once ? fork() : -1;
  if (!vandal) alarm(10);
  while (!vandal) scribble(exposed[random() % 2], random);

  std::size_t values = 0;
  for (int round = 0; round < 60; ++round) {
    const std::string name(1 + random() % 40, 'a' + random() % 4);
    directory.guard(name);
    Entry entry = directory.find(name);
    check(entry);
    if (const auto slot = slab.take()) {
      CHECK(slab.offset_of(*slot) + kSlotSize <= kSize);
      const Record record = {0, 0, 7, 0, INFINITY, std::uint32_t(*slot), 100, 0, 0, 0, 0};
      directory.publish(entry, record, std::string(random() % 60, 'x'));
    }
    directory.unguard(name);
    if (random() % 4 == 0) scribble(exposed[random() % 2], random);

    slab.drop_stale_pins(fds[1]);
    const std::string pinned = slab.mark();
    const SlotSets saved = {{7, std::string(random() % 16, char(random()))}};
    for (const std::size_t slot : slab.held_slots()) CHECK(slot < slab.count());
    if (round % 20 == 19) {
      std::string records = directory.save(saved)[7];
      if (!records.empty() && random() % 2) records[random() % records.size()] = random();
      restored.restore(records, saved.at(7));
      for (const Entry& listed : restored.page("", 20)) check(listed);
    }
    const Census census =
        directory.sweep({{7, {kSlotSize, slab.count()}}}, {}, saved, {{7, pinned}});
    slab.collect(census.referenced.at(7), {});
    values = census.values;
    for (const Entry& listed : directory.page("", 20)) check(listed);
    for (const std::string& guarded : directory.guarded_names()) directory.erase(guarded);
    directory.name_of(random());
    CHECK(directory.deleted_in({{7, {0, 3, 9}}}).size() <= 3);
    CHECK(slab.reader_pids().size() <= Slab::kPinBits);
    CHECK(directory.next_version(1) >> 62 == 0);
  }
  slab.close();
  directory.freeze();
  next.copy_from(directory);
  if (at_once) kill(vandal, SIGKILL), waitpid(vandal, nullptr, 0);
  for (const int fd : fds) close(fd);
  return values;
}

}  // namespace

int main() {
  alarm(600);
  std::size_t values = 0;
  for (std::uint64_t seed = 0; seed < 1500; ++seed) values += run(seed, seed % 10 == 0);
  CHECK(values > 1500);  // Otherwise the scribbling has left nothing to read.
}
