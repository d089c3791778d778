// How much of each device's memory is taken, and which devices can reach each other.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "common.h"

namespace lowtide::sim {

class Card {
 public:
  // Bytes of a device, given back on destruction.
  class Charge {
   public:
    Charge() = default;
    Charge(size_t& used, size_t size) : used_(&used), size_(size) { used += size; }
    Charge(Charge&& other) noexcept : used_(std::exchange(other.used_, nullptr)), size_(other.size_) {}
    ~Charge() {
      if (used_ != nullptr) *used_ -= size_;
    }

   private:
    size_t* used_ = nullptr;
    size_t size_ = 0;
  };

  Card(size_t capacity, bool peers) : capacity_(capacity), peers_(peers) {}

  size_t capacity() const { return capacity_; }
  size_t used(int device) const { return devices_[device].used; }
  size_t peak(int device) const { return devices_[device].peak; }
  size_t available(int device) const {
    size_t left = capacity_ - used(device);
    return left - std::min(left, devices_[device].occupied);
  }
  void occupy(int device, size_t bytes) { devices_[device].occupied = bytes; }
  // The driver's free figure, which leaves out what it could take back.
  size_t shown_free(int device) const {
    return available(device) - std::min(available(device), devices_[device].evictable);
  }
  void occupy_evictably(int device, size_t bytes) { devices_[device].evictable = bytes; }

  // In whole pages.
  Charge charge(int device, size_t size) {
    require(size <= available(device) / kGranularity * kGranularity, CUDA_ERROR_OUT_OF_MEMORY);
    Charge charge(devices_[device].used, round_up(size, kGranularity));
    devices_[device].peak = std::max(peak(device), used(device));
    return charge;
  }

  void set_peers(bool peers) { peers_ = peers; }
  bool are_peers(int device, int other) const { return peers_ && device != other; }
  bool peer_enabled(int device, int owner) const { return devices_[device].reaches[owner]; }
  void enable_peer(int device, int owner) {
    require(are_peers(device, owner), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(!std::exchange(devices_[device].reaches[owner], true), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  }

 private:
  struct Device {
    size_t used = 0;
    size_t peak = 0;
    size_t occupied = 0;
    size_t evictable = 0;
    std::array<bool, kMaxDevices> reaches{};
  };

  size_t capacity_;
  bool peers_;
  std::array<Device, kMaxDevices> devices_;
};

// The entry of a map keyed by address whose `size` covers `address`, or end().
template <class Map>
auto covering(Map& map, Address address) {
  auto it = map.upper_bound(address);
  if (it == map.begin()) return map.end();
  --it;
  return address - it->first < it->second.size ? it : map.end();
}

// One allocation or mapping.
struct Block {
  Range range;
  int device;
};

}  // namespace lowtide::sim
