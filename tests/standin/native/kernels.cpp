// Replace ATen's CUDA kernels by the CPU's, run over the same bytes, and turn a bad value into a device fault.
#include "kernels.h"

#include <ATen/Context.h>
#include <ATen/ops/copy_native.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "device.h"

namespace standin {
namespace {

const c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);

Values run_on_cpu(Call host) {
  const c10::KernelFunction* special = substitute(host.op);
  special ? special->callBoxed(host.op, kCpu, &host.arguments) : host.op.redispatchBoxed(kCpu, &host.arguments);
  return std::move(host.arguments);
}

// Results of the right shapes, if harmless values of the same shapes and dtypes pass.
std::optional<Values> garbage(const Call& host) {
  if (host.name() == "repeat_interleave" && host["output_size"].isInt())
    return Values{host["repeats"].toTensor().new_zeros(host["output_size"].toInt())};
  for (int integer : {0, 1}) {
    try {
      const Call harmless = with_harmless_values(host, integer);
      Values results = run_on_cpu(harmless);
      for (size_t at = 0; at < host.arguments.size(); ++at) {  // an out= argument takes its shape and its place
        if (!host.arguments[at].isTensor()) continue;
        for (c10::IValue& result : results) {
          if (!result.isSameIdentity(harmless.arguments[at]) || !result.toTensor().defined()) continue;
          const at::Tensor& written = host.arguments[at].toTensor();
          result = written.sizes() == result.toTensor().sizes() ? written : written.resize_(result.toTensor().sizes());
        }
      }
      return results;
    } catch (const std::exception&) {
    }
  }
  return std::nullopt;
}

// As Loss.cu words it. Other kernels' conditions are not modelled.
const char* condition_of(const std::string& op) {
  return op.starts_with("aten::nll_loss") ? "t >= 0 && t < n_classes" : "valid";
}

void assert_on_device(const Call& host, Error error) {
  const std::string& op = host.op.schema().name();
  if (error == cudaErrorAssert)
    std::fprintf(stderr, "%s: block: [0,0,0], thread: [0,0,0] Assertion `%s` failed.\n", op.c_str(), condition_of(op));
  fail(error);
}

Values run_as_kernel(const Call& host) {
  if (const int error = is_doomed() ? 0 : fault_that_cpu_misses(host)) assert_on_device(host, Error(error));
  if (is_doomed()) {  // nothing runs behind a fault, and backward kernels would trust the bad indices
    const auto results = garbage(host);
    return results ? *results : run_on_cpu(host);
  }
  try {
    return run_on_cpu(host);
  } catch (const std::exception& error) {
    if (std::strstr(error.what(), "ZeroDivisionError")) return run_on_cpu(without_zero_divisors(host));
    const auto results = garbage(host);
    if (!results) throw;  // the shapes or dtypes are to blame, which CUDA checks on the host
    assert_on_device(host, cudaErrorAssert);
    return *results;
  }
}

// While it lives, the CPU's generator is seeded from the real CUDA generator, whose offset moves on.
class Drawing {
 public:
  Drawing(const c10::IValue& given, c10::Device device) : cpu_(at::globalContext().defaultGenerator(c10::kCPU)) {
    at::Generator source = given.isGenerator() ? given.toGenerator() : at::globalContext().defaultGenerator(device);
    TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    const uint64_t seed = c10::get_hash(source.current_seed(), source.get_offset());
    source.set_offset(source.get_offset() + 4);
    saved_ = cpu_.get_state();
    cpu_.set_current_seed(seed);
  }
  ~Drawing() { cpu_.set_state(saved_); }

 private:
  at::Generator cpu_;
  at::Tensor saved_;
};

// A call's device tensors, each with its alias.
class Operands {
 public:
  Call on_host(Call call) {
    for (c10::IValue& value : call.arguments) {
      if (value.isDevice()) device_ = value.toDevice(), value = c10::Device(c10::kCPU);
      if (value.isGenerator()) value = c10::IValue();
      value = map_tensors(value, [&](const at::Tensor& tensor) { return tensor.is_cuda() ? alias(tensor) : tensor; });
    }
    return call;
  }

  c10::Device device() const { return pairs_.empty() ? device_ : pairs_[0].first.device(); }

  // Written arguments come back as themselves, and all else as new device tensors.
  c10::IValue on_device(const c10::IValue& result) const {
    return map_tensors(result, [&](const at::Tensor& tensor) {
      for (const auto& [original, alias] : pairs_)
        if (alias.is_same(tensor)) return original;
      return device_copy(tensor, device());
    });
  }

  void follow_resizes() const {
    for (const auto& [original, alias] : pairs_) {
      if (alias.sizes() == original.sizes() && alias.storage().data() == backing(original.storage().data())) continue;
      const at::Tensor resized = alias.clone();
      host_alias(original.resize_(resized.sizes())).copy_(resized);
    }
  }

 private:
  at::Tensor alias(const at::Tensor& tensor) {
    for (const auto& [original, alias] : pairs_)
      if (original.is_same(tensor)) return alias;
    return pairs_.emplace_back(tensor, host_alias(tensor)).second;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
  c10::Device device_ = c10::kCUDA;
};

void refuse_launch(Error error, const Call& given) {
  const bool is_sticky = error == cudaErrorAssert || error == cudaErrorIllegalAddress;
  TORCH_CHECK(!is_sticky || !library_error(given), library_error(given));
  C10_CUDA_CHECK(error);
}

void kernel(const Op& op, Values* stack) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                  c10::autocast_dispatch_keyset | c10::python_ks);
  const Call given{op, torch::jit::pop(*stack, op.schema().arguments().size())};
  check_devices(given);
  Operands operands;
  const Call host = as_cuda_reads(operands.on_host(given));
  const c10::cuda::CUDAGuard guard(operands.device());
  if (waits_for_inputs(given)) c10::cuda::stream_synchronize(c10::cuda::getCurrentCUDAStream());
  std::unique_lock lock(standin::mutex);  // torch's allocator and error reports have locks too, so they come after
  if (const Error earlier = begin_launch()) lock.unlock(), refuse_launch(earlier, given);
  std::optional<Drawing> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(given["generator"], guard.current_device());
  const Values results = reads_result_back(given) ? run_on_cpu(host) : run_as_kernel(host);
  const Error own = end_launch();
  drawing.reset();
  lock.unlock();
  C10_CUDA_CHECK(own);
  operands.follow_resizes();
  for (const c10::IValue& result : results) stack->push_back(operands.on_device(result));
}

// Between the host and the device, this is torch's own code.
void copy(const Op& op, Values* stack) {
  at::Tensor to = torch::jit::peek(*stack, 0, 3).toTensor(), from = torch::jit::peek(*stack, 1, 3).toTensor();
  if (to.is_cuda() && from.is_cuda()) return kernel(op, stack);
  at::native::copy_(to, from, stack->back().toBool());
  torch::jit::drop(*stack, 2);
}

bool launches_nothing(const c10::FunctionSchema& schema) {
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  const std::initializer_list<std::string_view> real = {
      "aten::empty", "aten::empty_strided", "aten::_efficientzerotensor", "aten::resize_",
      "aten::set_",  "aten::is_set_to",     "aten::_local_scalar_dense"};
  return std::ranges::count(real, schema.name()) || std::ranges::any_of(schema.returns(), is_view);
}

bool should_replace(const Op& op) {
  if (!op.hasSchema() || !op.schema().name().starts_with("aten::") || launches_nothing(op.schema())) return false;
  if (substitute(op) || op.operator_name() == c10::OperatorName("aten::convolution", "")) return true;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
}

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

[[gnu::constructor]] void install() {
  Quiet quiet;  // about overriding kernels
  const c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (should_replace(*c10::Dispatcher::singleton().findOp(name)))
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
  aten.impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
  prefer_plain_kernels();
}

}  // namespace
}  // namespace standin
