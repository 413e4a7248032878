// A thread takes a row. Where equal rows land in the table depends on the order of the threads, but
// they all land in one place, which keeps the least of them. So the result repeats.
#include "core/equal_rows.h"

#include "core/entry.h"
#include "cuda/launch.cuh"

namespace oc::cuda {
namespace {

using Entry = unsigned long long;  // as the atomics spell it
constexpr Entry kEmpty = ~Entry{0};
constexpr int kThreads = 256;

OC_DEVICE int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ void clear_table(Entry* table, int64_t size) {
  if (thread_number() < size) table[thread_number()] = kEmpty;
}

// Leaves each row's place in `first`.
template <class T>
__global__ void insert_rows(EqualRowsArgs args, HashedRows<T> rows, Entry* table) {
  const int64_t row = thread_number();
  if (row >= args.rows) return;
  int64_t place = rows.home(row);
  Entry held;
  while ((held = atomicCAS(table + place, kEmpty, row)) != kEmpty && !rows.equal(held, row)) {
    place = rows.after(place);
  }
  if (held != kEmpty && held > Entry(row)) atomicMin(table + place, Entry(row));
  args.first.as<int64_t>()[row] = place;
}

__global__ void read_table(EqualRowsArgs args, const Entry* table) {
  int64_t* const first = args.first.as<int64_t>() + thread_number();
  if (thread_number() < args.rows) *first = table[*first];
}

template <class T>
size_t find(const EqualRowsArgs& args, const Launch& launch) {
  const HashedRows<T> rows(args);
  const size_t needed = rows.size() * sizeof(Entry);
  if (needed > launch.scratch_bytes) return needed;
  Entry* const table = static_cast<Entry*>(launch.scratch);
  const auto over = [](int64_t count) {
    return Shape{ceil_div<int64_t>(count, kThreads), kThreads};
  };
  launch_kernel(clear_table, over(rows.size()), launch, table, rows.size());
  launch_kernel(insert_rows<T>, over(args.rows), launch, args, rows, table);
  launch_kernel(read_table, over(args.rows), launch, args, table);
  return needed;
}

size_t run(const EqualRowsArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? find<double>(args, launch) : find<float>(args, launch);
}

}  // namespace

OC_KERNEL(equal_rows, EqualRowsArgs, run);

}  // namespace oc::cuda
