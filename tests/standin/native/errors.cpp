// The names and texts of the errors that the stand-in returns. The real libcudart would start the driver to give them.
#include "device.h"

namespace {

struct Wording {
  cudaError_t error;
  const char *name, *text;
};

#define WORDING(error, text) {error, #error, text}

constexpr Wording kWordings[] = {
    WORDING(cudaErrorUnknown, "unknown error"),
    WORDING(cudaSuccess, "no error"),
    WORDING(cudaErrorInvalidValue, "invalid argument"),
    WORDING(cudaErrorMemoryAllocation, "out of memory"),
    WORDING(cudaErrorInitializationError, "initialization error"),
    WORDING(cudaErrorDevicesUnavailable, "CUDA-capable device(s) is/are busy or unavailable"),
    WORDING(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    WORDING(cudaErrorInvalidDevice, "invalid device ordinal"),
    WORDING(cudaErrorECCUncorrectable, "uncorrectable ECC error encountered"),
    WORDING(cudaErrorNotReady, "device not ready"),
    WORDING(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
    WORDING(cudaErrorAssert, "device-side assert triggered"),
    WORDING(cudaErrorLaunchFailure, "unspecified launch failure"),
    WORDING(cudaErrorNotSupported, "operation not supported"),
};

const Wording& wording(cudaError_t error) {
  for (const Wording& each : kWordings)
    if (each.error == error) return each;
  return kWordings[0];
}

}  // namespace

extern "C" const char* cudaGetErrorName(cudaError_t error) { return wording(error).name; }
extern "C" const char* cudaGetErrorString(cudaError_t error) { return wording(error).text; }
