// A short cut for the commonest tiles: short rows of dense float32, with no mask, NaN or infinity,
// that need no repair. The width is a constant, so a whole tile stays in registers from its load to
// its store. The results have the same bits as those of the general kernels.
#pragma once

#include "core/args.h"

namespace oc::OC_TARGET {

// Runs the tile that starts at `row`, or else writes nothing and returns false. It may read and
// write three values past the tile.
using ShortCut = bool (*)(const RowArgs& args, int64_t row);

// Null if no tile of this launch can take one.
ShortCut find_short_cut(const RowArgs& args);

}  // namespace oc::OC_TARGET
