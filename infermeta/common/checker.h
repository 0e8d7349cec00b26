// The checks that InferMeta is made of. Nothing throws: Paddle aborts the process when its shape
// callback does.
#pragma once

#include <initializer_list>
#include <string_view>

#include "infermeta/common/meta_tensor.h"

namespace moe_ext {

// Collects the first fault. `axes` is how the docs write a shape, such as "[S, k]".
class Checker {
 public:
  void Floating(const MetaTensor& tensor);
  void Integer(const MetaTensor& tensor);
  void HasDType(const MetaTensor& tensor, std::initializer_list<std::string_view> allowed);
  // kUnknown matches any size.
  void Shaped(const MetaTensor& tensor, const char* axes, const Shape& expected);
  // For axes such as "[..., k]".
  void HasLastDim(const MetaTensor& tensor, const char* axes);
  // `high_name` says where the upper bound comes from.
  void InRange(const char* name, int64_t value, int64_t low, int64_t high = kUnknown,
               const char* high_name = "");
  void FitsInt32(const char* what, int64_t count);
  void Allocatable(const MetaTensor& output);
  void Fail(std::string message);

  const std::string& error() const { return error_; }

 private:
  std::string error_;
};

}  // namespace moe_ext
