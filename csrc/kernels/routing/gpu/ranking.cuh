// A warp finds the best of one token's merits, which it holds in registers. Each merit is loaded
// once for every 32 choices, so once for any real model.
#pragma once

#include "csrc/kernels/common/gpu/pack.cuh"
#include "csrc/kernels/routing/top_k.h"

namespace moe_ext::gpu {

constexpr int kScoresPerLane = 8;

// Lane j returns the j-th best key below `bound`, for j below `choices`.
template <class LoadMerits>
MOE_DEVICE int64_t Choose(int64_t experts, int choices, int64_t bound, LoadMerits load) {
  int64_t chosen = kNoChoice;
  for (int64_t batch = 0; batch < experts; batch += kScoresPerLane * kWarp) {
    const int64_t first = batch + Lane();
    int32_t merits[kScoresPerLane];
    load(first, merits);
    int64_t keys[kScoresPerLane];
#pragma unroll
    for (int i = 0; i < kScoresPerLane; ++i) {
      const int64_t expert = first + i * kWarp;
      keys[i] = expert < experts ? ChoiceKey(merits[i], expert) : kNoChoice;
    }
    // The choices among earlier batches compete again. Each round finds the best key below that
    // of the round before.
    const int64_t earlier = chosen;
    int64_t below = bound;
    for (int j = 0; j < choices; ++j) {
      int64_t best = earlier < below ? earlier : kNoChoice;
#pragma unroll
      for (int i = 0; i < kScoresPerLane; ++i) {
        if (keys[i] < below && keys[i] > best) best = keys[i];
      }
#pragma unroll
      for (int step = kWarp / 2; step > 0; step /= 2) {
        const int64_t other = __shfl_sync(kAllLanes, best, Lane() ^ step);
        if (other > best) best = other;
      }
      if (Lane() == j) chosen = best;
      below = best;
    }
  }
  return chosen;
}

// Calls store(j, key) for the k best keys, on lane j % 32, and returns the last on every lane.
// load(first, merits) gives a lane the merits of the experts first, first + 32, and so on.
template <class LoadMerits, class Store>
MOE_DEVICE int64_t ForEachBest(int64_t experts, int64_t k, LoadMerits load, Store store) {
  int64_t bound = INT64_MAX;
  for (int64_t done = 0; done < k; done += kWarp) {
    const int choices = k - done < kWarp ? static_cast<int>(k - done) : kWarp;
    const int64_t key = Choose(experts, choices, bound, load);
    if (Lane() < choices) store(done + Lane(), key);
    bound = __shfl_sync(kAllLanes, key, choices - 1);
  }
  return bound;
}

}  // namespace moe_ext::gpu
