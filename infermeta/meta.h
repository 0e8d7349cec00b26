// What every InferMeta function is made of. No framework types, no data, and nothing throws:
// Paddle aborts the process when its shape callback does.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace moe_ext {

using Shape = std::vector<int64_t>;

// A size that is not known until the graph runs.
constexpr int64_t kUnknown = -1;

struct MetaTensor {
  Shape shape;
  std::string dtype;  // "float32" and so on; empty for an input that was left out

  bool present() const { return !dtype.empty(); }
  int64_t dim(size_t axis) const { return axis < shape.size() ? shape[axis] : kUnknown; }
};

// `outputs` is complete even beside an error, as Paddle asks for shapes and dtypes separately.
struct Inferred {
  std::vector<MetaTensor> outputs;
  std::string error;  // the first fault found, or empty
};

// Paddle's custom operators have no no_need_buffer flag. A gradient op that needs only the shape
// and dtype of a matrix takes this empty tensor, [rows, columns, 0], in its place.
MetaTensor ShapeCarrier(const MetaTensor& matrix);
MetaTensor Carried(const MetaTensor& carrier);

// kUnknown if either is; saturates.
int64_t Product(int64_t a, int64_t b);

std::string ToString(const Shape& shape);

// Collects the first fault. `axes` is how the docs write a shape, such as "[S, k]".
class Checker {
 public:
  void Floating(const char* name, const MetaTensor& tensor);
  void Integer(const char* name, const MetaTensor& tensor);
  void DType(const char* name, const MetaTensor& tensor,
             std::initializer_list<std::string_view> allowed);
  // kUnknown matches any size.
  void Shaped(const char* name, const MetaTensor& tensor, const char* axes, const Shape& expected);
  // An absent gradient stands for zeros.
  void Gradient(const char* name, const MetaTensor& gradient, const char* axes,
                const MetaTensor& of);
  // `high_name` says where the upper bound comes from.
  void InRange(const char* name, int64_t value, int64_t low, int64_t high, const char* high_name);
  void FitsInt32(const char* what, int64_t count);
  void Fail(std::string message);

  Inferred Return(std::vector<MetaTensor> outputs);

 private:
  std::string error_;
};

}  // namespace moe_ext
