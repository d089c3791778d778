// Driver entry points: the names and descriptions of error codes.
#include "entry.h"

using namespace lowtide::sim;

namespace {

struct Description {
  CUresult code;
  const char* name;
  const char* text;
};

#define DESCRIBE(suffix, text) \
  { CUDA_##suffix, "CUDA_" #suffix, text }
constexpr Description kDescriptions[] = {
    DESCRIBE(SUCCESS, "no error"),
    DESCRIBE(ERROR_INVALID_VALUE, "invalid argument"),
    DESCRIBE(ERROR_OUT_OF_MEMORY, "out of memory"),
    DESCRIBE(ERROR_NOT_INITIALIZED, "initialization error"),
    DESCRIBE(ERROR_DEINITIALIZED, "driver shutting down"),
    DESCRIBE(ERROR_STUB_LIBRARY, "CUDA driver is a stub library"),
    DESCRIBE(ERROR_DEVICE_UNAVAILABLE, "CUDA-capable device(s) is/are busy or unavailable"),
    DESCRIBE(ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    DESCRIBE(ERROR_INVALID_DEVICE, "invalid device ordinal"),
    DESCRIBE(ERROR_INVALID_CONTEXT, "invalid device context"),
    DESCRIBE(ERROR_MAP_FAILED, "mapping of buffer object failed"),
    DESCRIBE(ERROR_UNMAP_FAILED, "unmapping of buffer object failed"),
    DESCRIBE(ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"),
    DESCRIBE(ERROR_PEER_ACCESS_UNSUPPORTED, "peer access is not supported between these two devices"),
    DESCRIBE(ERROR_OPERATING_SYSTEM, "OS call failed or operation not supported on this OS"),
    DESCRIBE(ERROR_INVALID_HANDLE, "invalid resource handle"),
    DESCRIBE(ERROR_ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    DESCRIBE(ERROR_NOT_FOUND, "named symbol not found"),
    DESCRIBE(ERROR_NOT_READY, "device not ready"),
    DESCRIBE(ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    DESCRIBE(ERROR_PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    DESCRIBE(ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    DESCRIBE(ERROR_ASSERT, "device-side assert triggered"),
    DESCRIBE(ERROR_HOST_MEMORY_ALREADY_REGISTERED,
             "part or all of the requested memory range is already mapped"),
    DESCRIBE(ERROR_LAUNCH_FAILED, "unspecified launch failure"),
    DESCRIBE(ERROR_NOT_PERMITTED, "operation not permitted"),
    DESCRIBE(ERROR_NOT_SUPPORTED, "operation not supported"),
    DESCRIBE(ERROR_SYSTEM_DRIVER_MISMATCH, "system has unsupported display driver / cuda driver combination"),
    DESCRIBE(ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    DESCRIBE(ERROR_STREAM_CAPTURE_INVALIDATED, "operation failed due to a previous error during capture"),
    DESCRIBE(ERROR_STREAM_CAPTURE_MERGE, "operation would result in a merge of separate capture sequences"),
    DESCRIBE(ERROR_STREAM_CAPTURE_UNMATCHED, "capture was not ended in the same stream as it began"),
    DESCRIBE(ERROR_STREAM_CAPTURE_UNJOINED, "capturing stream has unjoined work"),
    DESCRIBE(ERROR_STREAM_CAPTURE_ISOLATION, "dependency created on uncaptured work in another stream"),
    DESCRIBE(ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capturing blocking stream"),
    DESCRIBE(ERROR_CAPTURED_EVENT, "operation not permitted on an event last recorded in a capturing stream"),
    DESCRIBE(ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture was begun by another thread"),
    DESCRIBE(ERROR_UNKNOWN, "unknown error"),
};
#undef DESCRIBE

CUresult describe(CUresult code, const char* Description::*part, const char** text) {
  out(text) = nullptr;
  for (const Description& description : kDescriptions) {
    if (description.code == code) *text = description.*part;
  }
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult cuGetErrorName(CUresult code, const char** text) {
  return metered(THIS_CALL, [&](Machine&) { return describe(code, &Description::name, text); });
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  return metered(THIS_CALL, [&](Machine&) { return describe(code, &Description::text, text); });
}
