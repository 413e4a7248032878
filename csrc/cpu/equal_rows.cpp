#include "core/equal_rows.h"

#include "core/entry.h"

namespace oc::OC_TARGET {
namespace {

template <class T>
size_t find(const EqualRowsArgs& args, const Launch& launch) {
  const HashedRows<T> rows(args);
  const size_t needed = rows.size() * sizeof(int64_t);
  if (needed > launch.scratch_bytes) return needed;
  int64_t *const table = static_cast<int64_t*>(launch.scratch), *first = args.first.as<int64_t>();
  memset(table, -1, needed);
  // The hashes come first, so that several rows' chains of products overlap.
  for (int64_t row = 0; row < args.rows; ++row) first[row] = rows.home(row);
  for (int64_t row = 0; row < args.rows; ++row) {
    int64_t place = first[row];
    while (table[place] >= 0 && !rows.equal(table[place], row)) place = rows.after(place);
    if (table[place] < 0) table[place] = row;
    first[row] = table[place];
  }
  return needed;
}

size_t run(const EqualRowsArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? find<double>(args, launch) : find<float>(args, launch);
}

}  // namespace

OC_KERNEL(equal_rows, EqualRowsArgs, run);

}  // namespace oc::OC_TARGET
