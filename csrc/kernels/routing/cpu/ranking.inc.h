// Finds the best of a token's merits, for the loops of each_isa.inc.h. These are plain and
// branchless, for the compiler to vectorise.

// Unrolled first, a short loop would not be vectorised.
#define MOE_AS_VECTORS _Pragma("GCC unroll 1")

constexpr int kStripes = 32;
constexpr int64_t kFewExperts = 512;
// Up to this many keys, counting the better ones beats the mispredicted branches of a sort.
constexpr int64_t kFewKeys = 48;

template <class T>
void WidenScores(const T* in, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_floating_point_v<T>) {
      out[i] = static_cast<float>(in[i]);
    } else {
      out[i] = ToFloat(in[i]);
    }
  }
}

// `count` values from `first` on, as float32: where they lie, or converted into `buffer`.
const float* AsFloats(Array array, int64_t first, int64_t count, float* buffer) {
  if (array.dtype == DType::kFloat32) return static_cast<const float*>(array.data) + first;
  VisitFloat(array.dtype, [&](auto element) {
    WidenScores(static_cast<const decltype(element)*>(array.data) + first, count, buffer);
  });
  return buffer;
}

// Lists the keys of at least the k best experts, and returns how many. Expert e belongs to stripe
// e % kStripes. The best merits of k stripes are k merits, so the k best all reach the least of
// them.
int64_t Shortlist(const int32_t* merits, int64_t experts, int64_t k, int64_t* keys) {
  int64_t count = 0;
  if (experts <= kStripes || k > kStripes) {
    for (; count < experts; ++count) keys[count] = ChoiceKey(merits[count], count);
    return count;
  }
  int32_t best[kStripes], beaten_by[kStripes] = {};
  for (int g = 0; g < kStripes; ++g) best[g] = merits[g];
  for (int64_t first = kStripes; first < experts; first += kStripes) {
    MOE_AS_VECTORS for (int g = 0; g < kStripes; ++g) {
      best[g] = merits[first + g] > best[g] ? merits[first + g] : best[g];
    }
  }
  for (int other = 0; other < kStripes; ++other) {
    MOE_AS_VECTORS for (int g = 0; g < kStripes; ++g) beaten_by[g] += best[other] > best[g];
  }
  int32_t bar = INT32_MAX;
  uint32_t stripes = 0;
  const int32_t places = static_cast<int32_t>(k);
  MOE_AS_VECTORS for (int g = 0; g < kStripes; ++g) {
    const int32_t merit = beaten_by[g] < places ? best[g] : INT32_MAX;
    bar = merit < bar ? merit : bar;
    stripes |= uint32_t{beaten_by[g] < places} << g;
  }
  for (; stripes != 0; stripes &= stripes - 1) {
    for (int64_t expert = __builtin_ctz(stripes); expert < experts; expert += kStripes) {
      keys[count] = ChoiceKey(merits[expert], expert);
      count += merits[expert] >= bar;
    }
  }
  return count;
}

// The state of one thread that ranks `experts` merits, token after token.
class Ranking {
 public:
  explicit Ranking(int64_t experts)
      : experts_(experts), merits_(CeilDiv(experts, kStripes) * kStripes), keys_(experts) {
    std::fill(merits() + experts, merits() + CeilDiv(experts, kStripes) * kStripes, kWorstMerit);
  }

  int32_t* merits() { return merits_.data(); }

  // The keys of the k best merits, best first.
  const int64_t* Best(int64_t k) {
    int64_t* keys = keys_.data();
    const int64_t count = Shortlist(merits(), experts_, k, keys);
    if (count > kFewKeys) {
      SortBestFirst(keys, k, count);
      return keys;
    }
    for (int64_t i = 0; i < count; ++i) {
      int64_t better = 0;
      for (int64_t other = 0; other < count; ++other) better += keys[other] > keys[i];
      ranked_[better] = keys[i];
    }
    return ranked_;
  }

 private:
  const int64_t experts_;
  SmallArray<int32_t, kFewExperts> merits_;
  SmallArray<int64_t, kFewExperts> keys_;
  int64_t ranked_[kFewKeys];
};

// The bias as float32, or zeros if there is none.
const float* BiasOrZeros(Array bias, int64_t experts, float* buffer) {
  if (bias.data) return AsFloats(bias, 0, experts, buffer);
  std::fill_n(buffer, experts, 0.f);
  return buffer;
}
