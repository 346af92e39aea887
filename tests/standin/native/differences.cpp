// Where a CUDA kernel does not behave as its CPU twin does.
#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "device.h"
#include "kernels.h"

namespace standin {
namespace {

bool is_indexing(const Call& call) { return call.is_any({"index", "_index_put_impl_"}); }
bool is_mask(const at::Tensor& tensor) { return tensor.dtype() == at::kBool || tensor.dtype() == at::kByte; }
bool is_on_cpu(const at::Tensor& tensor) { return tensor.is_cpu(); }
bool is_length(const std::string& parameter) { return parameter.ends_with("_lengths"); }
bool any(const at::Tensor& mask) { return mask.any().item<bool>(); }

bool has_stray_ctc_label(const Call& host) {
  const c10::IValue given = host["target_lengths"];
  const at::Tensor lengths = given.isTensor() ? given.toTensor() : at::tensor(given.toIntVector());
  at::Tensor labels = host["targets"].toTensor();
  labels = labels.dim() == 2 ? labels.masked_select(at::arange(labels.size(1)).lt(lengths.unsqueeze(1)))
                             : labels.slice(0, 0, lengths.sum().item<int64_t>());
  return any(labels.lt(0)) || any(labels.ge(host["log_probs"].toTensor().size(-1)));
}

}  // namespace

void check_devices(const Call& given) {
  if (given.name().starts_with("_foreach_") || given.name() == "copy_") return;  // these may span devices
  std::optional<c10::Device> first;
  for (size_t at = 0; at < given.arguments.size(); ++at) {
    if (is_length(given.parameter(at)) || (is_indexing(given) && given.parameter(at) == "indices")) continue;
    for (const at::Tensor& tensor : tensors_in(given.arguments[at])) {
      if (tensor.is_cpu() && tensor.dim() == 0) continue;
      first = first.value_or(tensor.device());
      TORCH_CHECK(tensor.device() == *first && tensor.is_cuda(),
                  "Expected all tensors to be on the same device, but found one on ", tensor.device());
    }
  }
}

bool waits_for_inputs(const Call& given) {
  if (given.name() == "_ctc_loss") return !std::ranges::all_of(tensors_in(given["target_lengths"]), is_on_cpu);
  if (!is_indexing(given)) return reads_result_back(given);
  const auto indices = tensors_in(given["indices"]), values = tensors_in(given["values"]);
  const bool is_fill = indices.size() == 1 && !values.empty() && values[0].is_cpu() && !given["accumulate"].toBool();
  return std::ranges::any_of(indices, is_on_cpu) || (std::ranges::any_of(indices, is_mask) && !is_fill);
}

// These kernels report a bad value from the host, as an ordinary exception.
bool reads_result_back(const Call& given) {
  if (is_indexing(given) || given.name() == "_ctc_loss" || !given["output_size"].isNone()) return false;
  return given.op.hasTag(at::Tag::dynamic_output_shape) || given.op.hasTag(at::Tag::data_dependent_output);
}

int fault_that_cpu_misses(const Call& host) {
  // CUDA reads out of bounds here and dies only if the address is unmapped. Assume the worst.
  if (host.name() == "_ctc_loss" && has_stray_ctc_label(host)) return cudaErrorIllegalAddress;
  const bool is_bag = host.is_any({"_embedding_bag", "_embedding_bag_forward_only"});
  return is_bag && any(host["offsets"].toTensor().diff().lt(0)) ? cudaErrorAssert : cudaSuccess;
}

// Operands on which the CPU's kernel does what CUDA's does on the given ones.
Call as_cuda_reads(Call host) {
  const auto change = [&](const std::string& parameter, const auto& function) {
    for (size_t at = 0; at < host.arguments.size(); ++at)
      if (host.parameter(at) == parameter) host.arguments[at] = function(host.arguments[at].toTensor());
  };
  if (host.is_any({"multilabel_margin_loss_forward", "multilabel_margin_loss_backward"}))  // any negative ends a row
    change("target", [](const at::Tensor& labels) { return labels.masked_fill(labels.lt(0).cumsum(-1).gt(0), -1); });
  const bool goes_through_index_put = host.is_any({"index_add", "index_add_", "scatter_add", "scatter_add_"});
  if (goes_through_index_put && at::globalContext().deterministicAlgorithms()) {
    const int64_t size = host["self"].toTensor().size(host["dim"].toInt());
    change("index", [&](const at::Tensor& index) { return at::where(index.lt(0), index.add(size), index); });
  }
  if (host.name() == "copy_" && host["self"].toTensor().dtype() == at::kInt &&
      host["src"].toTensor().is_floating_point())  // the cast saturates
    change("src", [](const at::Tensor& from) { return from.to(at::kDouble).nan_to_num(0).clamp(INT32_MIN, INT32_MAX); });
  return host;
}

// CUDA divides integers by zero in silence.
Call without_zero_divisors(Call host) {
  c10::IValue& divisor = host.arguments.at(1);
  divisor =
      divisor.isTensor() ? c10::IValue(divisor.toTensor().masked_fill(divisor.toTensor().eq(0), 1)) : c10::IValue(1);
  return host;
}

Call with_harmless_values(Call host, int integer) {
  for (size_t at = 0; at < host.arguments.size(); ++at) {
    const std::string& parameter = host.parameter(at);
    host.arguments[at] = map_tensors(host.arguments[at], [&](const at::Tensor& tensor) {
      const bool is_shape = is_length(parameter) || (parameter == "indices" && is_mask(tensor));
      if (is_shape || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
      return at::full_like(tensor, tensor.is_floating_point() ? 0.5 : integer);
    });
  }
  return host;
}

// How a dead context shows in an op that calls cuBLAS or cuDNN: as a plain RuntimeError, with no error code.
const char* library_error(const Call& given) {
  if (given.is_any({"mm", "addmm", "bmm", "baddbmm"}))
    return "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm( handle, opa, opb, m, n, k, ...)`";
  return given.name().starts_with("convolution") ? "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED" : nullptr;
}

}  // namespace standin
