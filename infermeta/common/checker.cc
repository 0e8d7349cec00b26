#include "infermeta/common/checker.h"

#include <algorithm>

namespace moe_ext {
namespace {

constexpr int64_t kPaddleMaxRank = 9;

bool Matches(const Shape& actual, const Shape& expected) {
  return std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(),
                    [](int64_t a, int64_t b) { return a == b || a == kUnknown || b == kUnknown; });
}

}  // namespace

void Checker::Floating(const MetaTensor& tensor) {
  HasDType(tensor, {"float16", "bfloat16", "float32", "float64"});
}

void Checker::Integer(const MetaTensor& tensor) { HasDType(tensor, {"int32", "int64"}); }

void Checker::HasDType(const MetaTensor& tensor, std::initializer_list<std::string_view> allowed) {
  if (std::find(allowed.begin(), allowed.end(), tensor.dtype) != allowed.end()) return;
  std::string choices;
  for (const std::string_view& dtype : allowed) {
    if (!choices.empty()) choices += &dtype == allowed.end() - 1 ? " or " : ", ";
    choices += dtype;
  }
  Fail(tensor.name + (" must have dtype " + choices) + ", but " +
       (tensor.present() ? "has " + tensor.dtype : "holds no data"));
}

void Checker::Shaped(const MetaTensor& tensor, const char* axes, const Shape& expected) {
  if (Matches(tensor.shape, expected)) return;
  std::string message = tensor.name + std::string(" must have shape ") + axes;
  if (std::any_of(expected.begin(), expected.end(), [](int64_t size) { return size >= 0; })) {
    message += " = " + ToString(expected);
  }
  message += ", but has " + ToString(tensor.shape);
  if (expected.size() == 2 && Matches(tensor.shape, {expected[1], expected[0]})) {
    message += std::string("; transpose it: ") + tensor.name + ".transpose([1, 0])";
  }
  Fail(message);
}

void Checker::HasLastDim(const MetaTensor& tensor, const char* axes) {
  if (tensor.rank() == 0) Shaped(tensor, axes, {kUnknown});
}

void Checker::InRange(const char* name, int64_t value, int64_t low, int64_t high,
                      const char* high_name) {
  const auto fail = [&](const std::string& bound) {
    Fail(name + (" must be " + bound) + ", but is " + std::to_string(value));
  };
  if (value < low) fail("at least " + std::to_string(low));
  if (high >= 0 && value > high) fail("at most " + (high_name + (" = " + std::to_string(high))));
}

void Checker::FitsInt32(const char* what, int64_t count) {
  InRange(what, std::max<int64_t>(count, 0), 0, INT32_MAX, "the largest int32 index");
}

// Empty inputs can have sizes whose product would wrap around in the allocator.
void Checker::Allocatable(const MetaTensor& output) {
  int64_t elements = 1;
  for (int64_t size : output.shape) elements = Product(elements, std::max<int64_t>(size, 1));
  if (elements > INT64_MAX / 16 || output.rank() > kPaddleMaxRank) {
    Fail("an output of shape " + ToString(output.shape) + " is too large");
  }
}

void Checker::Fail(std::string message) {
  if (error_.empty()) error_ = std::move(message);
}

}  // namespace moe_ext
