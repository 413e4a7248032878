#include "core/head.h"

#include "core/entry.h"

namespace oc::OC_TARGET {

template <class T>
void move_head(const Head<T>& head, Direction direction, const Launch&) {
  const bool gathers = direction == Direction::kForward;
  visit<T>(gathers ? head.args.x : head.args.out, [&](auto* data) {
    for (int64_t row = 0; row < head.args.rows; ++row) {
      for (int rank = 0; rank < head.args.k; ++rank) {
        gathers ? head.gather(data, row, rank) : head.scatter(data, row, rank);
      }
    }
  });
}

// A row kernel on the CPU always needs scratch, so without any it only measures.
size_t walk_scratch(const RowArgs& args, const Launch& launch) {
  return run_rows(args, {launch.threads, 0, nullptr, nullptr, 0});
}

OC_KERNEL(head, HeadArgs, run_head);

}  // namespace oc::OC_TARGET
