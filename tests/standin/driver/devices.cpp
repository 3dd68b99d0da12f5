#include "devices.h"

#include <algorithm>
#include <optional>
#include <sstream>
#include <vector>

#include "machine.h"

namespace standin {
namespace {

auto& visible_cards = *new std::vector<int>;

std::string uuid_text(const CUuuid& uuid) {
  std::string text = "GPU";
  for (int index = 0; index < 16; ++index) {
    if (index == 0 || index == 4 || index == 6 || index == 8 || index == 10) text += '-';
    char digits[3];
    snprintf(digits, sizeof digits, "%02x", static_cast<uint8_t>(uuid.bytes[index]));
    text += digits;
  }
  return text;
}

// A card is named by its index, or by any prefix of its UUID that no other card shares.
std::optional<int> card_named(const std::string& name) {
  std::vector<int> matches;
  for (int card = 0; card < static_cast<int>(machine()->card_count); ++card) {
    const std::string uuid = uuid_text(machine()->cards[card].uuid);
    const bool starts_uuid = name.size() > 4 && uuid.compare(0, name.size(), name) == 0;
    if (starts_uuid || name == std::to_string(card)) matches.push_back(card);
  }
  if (matches.size() != 1) return std::nullopt;
  return matches.front();
}

std::vector<int> cards_listed(const char* list) {
  std::vector<int> cards;
  std::istringstream names(list);
  for (std::string name; std::getline(names, name, ',');) {
    const std::optional<int> card = card_named(name);
    if (!card) break;  // the driver keeps what came before a bad entry
    require(std::count(cards.begin(), cards.end(), *card) == 0, CUDA_ERROR_INVALID_DEVICE);
    cards.push_back(*card);
  }
  return cards;
}

int attribute_value(CUdevice_attribute attribute, int card) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
      return machine()->cards[card].exclusive ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : 0;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return card + 1;
    default:
      return 0;
  }
}

}  // namespace

void discover_devices() {
  require(machine() != nullptr, CUDA_ERROR_NO_DEVICE);
  if (const char* list = getenv("CUDA_VISIBLE_DEVICES")) {
    visible_cards = cards_listed(list);
  } else {
    for (uint64_t card = 0; card < machine()->card_count; ++card) visible_cards.push_back(card);
  }
  require(!visible_cards.empty(), CUDA_ERROR_NO_DEVICE);
}

int card_of(CUdevice device) {
  require(static_cast<size_t>(device) < visible_cards.size(), CUDA_ERROR_INVALID_DEVICE);
  return visible_cards[device];
}

CUdevice device_of(int card) {
  const auto found = std::find(visible_cards.begin(), visible_cards.end(), card);
  require(found != visible_cards.end(), CUDA_ERROR_INVALID_DEVICE);
  return found - visible_cards.begin();
}

bool are_peers(CUdevice device, CUdevice other) {
  const Card* cards = machine()->cards;
  return cards[card_of(device)].linked && cards[card_of(other)].linked && device != other;
}

}  // namespace standin

using namespace standin;

CUresult cuDeviceGetCount(int* count) {
  return enter(__func__, Needs::init, [&] { store(count, visible_cards.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return enter(__func__, Needs::init, [&] { store(device, device_of(card_of(ordinal))); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return enter(__func__, Needs::init, [&] { store(uuid, machine()->cards[card_of(device)].uuid); });
}

CUresult cuDeviceCanAccessPeer(int* can_access, CUdevice device, CUdevice peer) {
  return enter(__func__, Needs::init, [&] { store(can_access, are_peers(device, peer)); });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return enter(__func__, Needs::init, [&] {
    require(name != nullptr && length > 0);
    snprintf(name, length, "Stand-in GPU %d", card_of(device));
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return enter(__func__, Needs::init, [&] {
    store(bytes, machine()->cards[card_of(device)].capacity);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return enter(__func__, Needs::init, [&] {
    require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
    store(value, attribute_value(attribute, card_of(device)));
  });
}
