#include "core/entry.h"
#include "core/head.h"
#include "cuda/launch.cuh"

namespace oc::cuda {
namespace {

constexpr int kThreads = 256;

// A thread takes one rank of one row.
template <class T, Direction kDirection>
__global__ void __launch_bounds__(kThreads) move_head_kernel(Head<T> head) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = at / head.args.k;
  const int rank = static_cast<int>(at - row * head.args.k);
  if (row >= head.args.rows) return;
  if constexpr (kDirection == Direction::kForward) {
    visit<T>(head.args.x, [&](auto* x) { head.gather(x, row, rank); });
  } else {
    visit<T>(head.args.out, [&](auto* grad_x) { head.scatter(grad_x, row, rank); });
  }
}

}  // namespace

template <class T>
void move_head(const Head<T>& head, Direction direction, const Launch& launch) {
  launch_kernel(direction == Direction::kForward ? move_head_kernel<T, Direction::kForward>
                                                 : move_head_kernel<T, Direction::kBackward>,
                {ceil_div<int64_t>(head.args.rows * head.args.k, kThreads), kThreads}, launch,
                head);
}

// A head fits on the chip.
size_t walk_scratch(const RowArgs&, const Launch&) { return 0; }

OC_KERNEL(head, HeadArgs, run_head);

}  // namespace oc::cuda
