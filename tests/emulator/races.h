// Finds races in shared memory, and reads of bytes that the block has not written.
//
// Two threads race if both touch a byte, one of them writes it, and no barrier that both pass lies
// between. That does not depend on the order in which warps happen to run. As in CUDA, lanes of one
// warp need a barrier too, and volatile or atomic accesses do not race with each other.
#pragma once

#include <array>
#include <cstring>

#include "program.h"

namespace emulator {

class RaceDetector {
 public:
  bool looks = true;

  void start_block(size_t bytes) {
    history_.assign(bytes, {});
    block_barrier();
  }

  void block_barrier() { block_barrier_ = ++now_; }
  void warp_barrier(int warp) { warp_barriers_[warp] = ++now_; }

  void access(int thread, size_t at, int bytes, bool writes, bool strong) {
    if (!looks) return;
    const Access access{now_, static_cast<int16_t>(thread), kAlone, strong};
    History before = history_[at];
    History after = next(before, access, writes);
    // Neighbouring bytes nearly always share their history.
    for (History* byte = &history_[at]; bytes--; *byte++ = after) {
      if (memcmp(byte, &before, sizeof before)) after = next(before = *byte, access, writes);
    }
  }

 private:
  enum Company : uint8_t { kAlone, kWithinWarp, kAcrossWarps };

  // The last access, which for reads stands for all that no barrier has settled.
  struct Access {
    uint32_t time;  // 0 if there was none
    int16_t thread;
    Company company;
    bool strong;
  };

  struct History {
    Access write, read;
  };

  // Whether an earlier access may in truth happen together with this thread's.
  bool overlaps(Access earlier, int thread) const {
    if (earlier.time < block_barrier_) return false;
    const int warp = thread / kLanes;
    if (earlier.company == kAcrossWarps || earlier.thread / kLanes != warp) return true;
    return earlier.time >= warp_barriers_[warp] &&
           (earlier.thread != thread || earlier.company == kWithinWarp);
  }

  void check(Access earlier, Access access, const char* what) const {
    if (!overlaps(earlier, access.thread) || (earlier.strong && access.strong)) return;
    throw Fault("a race in shared memory: thread " + std::to_string(access.thread) + what +
                ", with no barrier between");
  }

  History next(History history, Access access, bool writes) const {
    if (writes) {
      check(history.write, access, " writes what another wrote");
      check(history.read, access, " writes what another read");
    } else {
      if (!history.write.time) throw Fault("a read of unwritten shared memory");
      check(history.write, access, " reads what another wrote");
    }
    Access& last = writes ? history.write : history.read;
    if (overlaps(last, access.thread)) {
      const bool same_warp = last.thread / kLanes == access.thread / kLanes;
      access.company = same_warp && last.company != kAcrossWarps ? kWithinWarp : kAcrossWarps;
      access.strong &= last.strong;
    }
    last = access;
    return history;
  }

  std::vector<History> history_;
  uint32_t now_ = 0, block_barrier_ = 0;
  std::array<uint32_t, 32> warp_barriers_{};
};

}  // namespace emulator
