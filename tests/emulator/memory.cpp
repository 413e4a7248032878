#include "memory.h"

namespace emulator {

Memory::Memory(const Kernel& kernel, int threads, size_t dynamic_bytes, void** arguments,
               const std::vector<Region>& regions)
    : kernel_(kernel),
      regions_(regions),
      parameters_(kernel.parameter_bytes),
      shared_(kernel.static_shared_bytes + dynamic_bytes),
      local_(kernel.local_bytes * threads) {
  for (const auto& [offset, bytes] : kernel.parameters) {
    memcpy(&parameters_[offset], *arguments++, bytes);
  }
}

Memory::Place Memory::locate(Space space, uint64_t address, int bytes, int thread) {
  if (space == Space::kGeneric) {
    const uint64_t tag = address >> kSpaceShift;
    const bool tagged = tag > 0 && tag <= static_cast<uint64_t>(Space::kParameter);
    space = tagged ? static_cast<Space>(tag) : Space::kGlobal;
    if (tagged) address -= tag << kSpaceShift;
  }
  if (address & (bytes - 1)) throw Fault("a misaligned access");
  if (space == Space::kGlobal) return locate_global(address, bytes);

  address = static_cast<uint32_t>(address);
  const auto within = [&](char* start, size_t size, const char* name) {
    if (address + bytes > size) throw Fault(std::string("an access outside ") + name);
    return Place{start + address, space, address};
  };
  if (space == Space::kParameter) {
    return within(parameters_.data(), parameters_.size(), "the parameters");
  }
  if (space == Space::kLocal) {
    const size_t size = kernel_.local_bytes;
    return within(local_.data() + thread * size, size, "local memory");
  }
  const size_t fixed = kernel_.static_shared_bytes;
  if (address < kDynamicShared) return within(shared_.data(), fixed, "shared memory");
  address += fixed - kDynamicShared;
  return within(shared_.data(), shared_.size(), "shared memory");
}

Memory::Place Memory::locate_global(uint64_t address, int bytes) {
  const auto holds = [&](const Region& region) {
    return region.start <= address && address < region.end && address + bytes <= region.end;
  };
  if (!holds(recent_)) {
    const auto found = std::find_if(regions_.begin(), regions_.end(), holds);
    if (found == regions_.end()) throw Fault("an access to global memory outside every tensor");
    recent_ = *found;
  }
  return {reinterpret_cast<char*>(address), Space::kGlobal, address - recent_.allocation};
}

}  // namespace emulator
