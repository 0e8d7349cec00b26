#include "infermeta/meta.h"

#include <algorithm>

namespace moe_ext {
namespace {

bool Matches(const Shape& actual, const Shape& expected) {
  return std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(),
                    [](int64_t a, int64_t b) { return a == b || a == kUnknown || b == kUnknown; });
}

}  // namespace

MetaTensor ShapeCarrier(const MetaTensor& matrix) {
  return {{matrix.dim(0), matrix.dim(1), 0}, matrix.dtype};
}

MetaTensor Carried(const MetaTensor& carrier) {
  return {{carrier.dim(0), carrier.dim(1)}, carrier.dtype};
}

int64_t Product(int64_t a, int64_t b) {
  if (a < 0 || b < 0) return kUnknown;
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

std::string ToString(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kUnknown ? "?" : std::to_string(size));
  }
  return "[" + text + "]";
}

void Checker::Floating(const char* name, const MetaTensor& tensor) {
  DType(name, tensor, {"float16", "bfloat16", "float32", "float64"});
}

void Checker::Integer(const char* name, const MetaTensor& tensor) {
  DType(name, tensor, {"int32", "int64"});
}

void Checker::DType(const char* name, const MetaTensor& tensor,
                    std::initializer_list<std::string_view> allowed) {
  if (std::find(allowed.begin(), allowed.end(), tensor.dtype) != allowed.end()) return;
  std::string choices;
  for (const std::string_view& dtype : allowed) {
    if (!choices.empty()) choices += &dtype == allowed.end() - 1 ? " or " : ", ";
    choices += dtype;
  }
  Fail(name + (" must have dtype " + choices) + ", but " +
       (tensor.present() ? "has " + tensor.dtype : "holds no data"));
}

void Checker::Shaped(const char* name, const MetaTensor& tensor, const char* axes,
                     const Shape& expected) {
  if (Matches(tensor.shape, expected)) return;
  std::string message = name + std::string(" must have shape ") + axes;
  if (std::any_of(expected.begin(), expected.end(), [](int64_t size) { return size >= 0; })) {
    message += " = " + ToString(expected);
  }
  message += ", but has " + ToString(tensor.shape);
  if (Matches(tensor.shape, {expected.rbegin(), expected.rend()})) {
    message += std::string("; transpose it: ") + name + ".transpose([1, 0])";
  }
  Fail(message);
}

void Checker::Gradient(const char* name, const MetaTensor& gradient, const char* axes,
                       const MetaTensor& of) {
  if (!gradient.present()) return;
  DType(name, gradient, {of.dtype});
  Shaped(name, gradient, axes, of.shape);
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

void Checker::Fail(std::string message) {
  if (error_.empty()) error_ = std::move(message);
}

Inferred Checker::Return(std::vector<MetaTensor> outputs) {
  for (const MetaTensor& output : outputs) {
    // Empty inputs can have sizes whose product would wrap around in the allocator.
    if (Product(output.dim(0), output.dim(1)) > INT64_MAX / 16) {
      Fail("an output of shape " + ToString(output.shape) + " is too large");
    }
  }
  return {std::move(outputs), std::move(error_)};
}

}  // namespace moe_ext
