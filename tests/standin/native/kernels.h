// What the kernels' files share.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string_view>

namespace standin {

using Op = c10::OperatorHandle;
using Values = std::vector<c10::IValue>;

// aliases.cpp
c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change);
std::vector<at::Tensor> tensors_in(const c10::IValue& value);
at::Tensor host_alias(const at::Tensor& tensor);
at::Tensor device_copy(const at::Tensor& tensor, c10::Device device);

// One call of an op, with its arguments by name.
struct Call {
  const Op& op;
  Values arguments;

  std::string_view name() const { return std::string_view(op.schema().name()).substr(sizeof("aten::") - 1); }
  bool is_any(std::initializer_list<std::string_view> names) const { return std::ranges::count(names, name()); }
  const std::string& parameter(size_t at) const { return op.schema().arguments()[at].name(); }
  c10::IValue operator[](std::string_view parameter) const {
    const auto at = op.schema().argumentIndexWithName(parameter);
    return at ? arguments[*at] : c10::IValue();
  }
};

// differences.cpp: where a CUDA kernel does not behave as its CPU twin does.
void check_devices(const Call& given);
bool waits_for_inputs(const Call& given);
bool reads_result_back(const Call& given);
int fault_that_cpu_misses(const Call& host);
Call as_cuda_reads(Call host);
Call without_zero_divisors(Call host);
Call with_harmless_values(Call host, int integer);
const char* library_error(const Call& given);

// substitutes.cpp: CPU code for kernels that only CUDA has.
const c10::KernelFunction* substitute(const Op& op);
void prefer_plain_kernels();

}  // namespace standin
