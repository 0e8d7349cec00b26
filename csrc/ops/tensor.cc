#include "csrc/ops/tensor.h"

#include "paddle/phi/core/enforce.h"

namespace moe_ext {
namespace {

struct KnownDType {
  const char* name;
  phi::DataType paddle;
  DType kernel;
};

constexpr KnownDType kKnownDTypes[] = {
    {"float32", phi::DataType::FLOAT32, DType::kFloat32},
    {"bfloat16", phi::DataType::BFLOAT16, DType::kBFloat16},
    {"int32", phi::DataType::INT32, DType::kInt32},
    {"int64", phi::DataType::INT64, DType::kInt64},
    {"float16", phi::DataType::FLOAT16, DType::kFloat16},
    {"float64", phi::DataType::FLOAT64, DType::kFloat64},
};

const KnownDType* Find(phi::DataType dtype) {
  for (const KnownDType& known : kKnownDTypes) {
    if (known.paddle == dtype) return &known;
  }
  return nullptr;
}

}  // namespace

bool IsPresent(const Tensor& tensor) {
  return tensor.defined() && tensor.dtype() != phi::DataType::UNDEFINED;
}

std::string DTypeName(phi::DataType dtype) {
  if (dtype == phi::DataType::UNDEFINED) return "";
  const KnownDType* known = Find(dtype);
  return known ? known->name : phi::DataTypeToString(dtype);
}

phi::DataType DTypeNamed(const std::string& name) {
  for (const KnownDType& known : kKnownDTypes) {
    if (name == known.name) return known.paddle;
  }
  return phi::DataType::FLOAT32;  // only beside an InferMeta error, which the kernel raises
}

MetaTensor MetaOf(const Tensor& tensor) {
  return IsPresent(tensor) ? MetaTensor{tensor.shape(), DTypeName(tensor.dtype())} : MetaTensor{};
}

DType KernelDType(const Tensor& tensor) { return Find(tensor.dtype())->kernel; }

void* RawData(const Tensor& tensor) {
  return IsPresent(tensor) && tensor.numel() > 0 ? const_cast<void*>(tensor.data()) : nullptr;
}

void RaiseValueError(const std::string& message) {
  PADDLE_THROW(phi::errors::InvalidArgument("%s.", message));
}

void RaiseIndexError(const std::string& message) {
  PADDLE_THROW(phi::errors::OutOfRange("%s.", message));
}

void RaiseRuntimeError(const std::string& message) {
  PADDLE_THROW(phi::errors::Unavailable("%s.", message));
}

std::vector<MetaTensor> Checked(Inferred inferred) {
  if (!inferred.error.empty()) RaiseValueError(inferred.error);
  return std::move(inferred.outputs);
}

}  // namespace moe_ext
