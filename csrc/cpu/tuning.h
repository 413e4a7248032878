// Where the CPU kernels change design. The designs go by width and layout alone, so a row's bits
// do not depend on its batch. tests/samples.py lists widths on both sides of each limit.
#pragma once

namespace oc {

// The widest rows that go one to a lane. When classes are not the last axis, neighbouring rows are
// neighbours in memory, and a tile pays for longer.
constexpr int kTileWidth = 128;
constexpr int kStridedTileWidth = 1024;

// The widest rows that have a kernel for their own width (cpu/short_rows.h). It permutes by
// selects, which cost more the fewer lanes they serve.
constexpr int short_cut_width(int lanes) { return lanes >= 16 ? 16 : lanes >= 8 ? 13 : 0; }
// How many tiles ahead that kernel fetches its memory.
constexpr int kTilesAhead = 4;

// The vectors that a walk takes at a time. AVX2 spills at four, and is still faster for it.
constexpr int walk_vectors(int vector_bytes) { return vector_bytes >= 32 ? 4 : 2; }

// The widest row that one sorting network takes. Wider rows are dealt into buckets first.
constexpr int kNetworkWidth = 4096;
constexpr int kMeanBucket = 192;
constexpr int kMaxBuckets = 2048;

// Wider rows would push the current one out of cache if the next were fetched early.
constexpr int kPrefetchWidth = 16384;

// A wider row outgrows the second cache, so each move to a place that is out of order would wait
// for the third. Such places are then fetched this many moves early.
constexpr int kCachedWidth = 1 << 17, kMovesAhead = 64;

// The largest module that runs as one kernel. Its order is kept in a byte for each class.
constexpr int kMaxModuleWidth = 256, kMaxModuleUnits = 64;

// The widest layer of a tanh integrand, which cannot be swept. It has up to two.
constexpr int kMaxTanhWidth = 64;

// The most logits that share one maximum while a head is selected.
constexpr int kTopBlock = 256;

// Elements of a sort that make another thread worth waking, and how many times more it takes of a
// kernel that only streams through them.
constexpr int kElementsPerThread = 8192;
constexpr int kLightWork = 4;

constexpr int kMaxWorkers = 1024;
constexpr int kPiecesAShare = 16;

// Results and scratch of this size ask for huge pages.
constexpr int kHugeBufferBytes = 4 << 20;

}  // namespace oc
