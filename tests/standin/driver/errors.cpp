// Names and descriptions of the errors that the stand-in returns, or that a test might inject.
#include "entry.h"

namespace {

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

#define ERROR_TEXT(name, description) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, description}

constexpr ErrorText error_texts[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR_TEXT(INVALID_VALUE, "invalid argument"),
    ERROR_TEXT(OUT_OF_MEMORY, "out of memory"),
    ERROR_TEXT(NOT_INITIALIZED, "initialization error"),
    ERROR_TEXT(DEINITIALIZED, "driver shutting down"),
    ERROR_TEXT(DEVICE_UNAVAILABLE, "the device is busy or unavailable"),
    ERROR_TEXT(NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR_TEXT(INVALID_DEVICE, "invalid device ordinal"),
    ERROR_TEXT(INVALID_CONTEXT, "invalid device context"),
    ERROR_TEXT(MAP_FAILED, "mapping failed"),
    ERROR_TEXT(ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"),
    ERROR_TEXT(OPERATING_SYSTEM, "a call to the operating system failed"),
    ERROR_TEXT(INVALID_HANDLE, "invalid resource handle"),
    ERROR_TEXT(ILLEGAL_STATE, "the operation is not legal in the present state"),
    ERROR_TEXT(NOT_FOUND, "named symbol not found"),
    ERROR_TEXT(NOT_READY, "device not ready"),
    ERROR_TEXT(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR_TEXT(LAUNCH_TIMEOUT, "the launch timed out"),
    ERROR_TEXT(CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR_TEXT(ASSERT, "device-side assert triggered"),
    ERROR_TEXT(HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered"),
    ERROR_TEXT(HOST_MEMORY_NOT_REGISTERED, "the memory is not registered"),
    ERROR_TEXT(MISALIGNED_ADDRESS, "misaligned address"),
    ERROR_TEXT(LAUNCH_FAILED, "unspecified launch failure"),
    ERROR_TEXT(NOT_PERMITTED, "operation not permitted"),
    ERROR_TEXT(NOT_SUPPORTED, "operation not supported"),
    ERROR_TEXT(SYSTEM_DRIVER_MISMATCH, "the driver and its kernel module do not match"),
    ERROR_TEXT(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR_TEXT(STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture"),
    ERROR_TEXT(STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capturing stream"),
    ERROR_TEXT(CAPTURED_EVENT, "the event was last recorded in a capturing stream"),
    ERROR_TEXT(STREAM_CAPTURE_WRONG_THREAD, "another thread began this capture"),
    ERROR_TEXT(UNKNOWN, "unknown error"),
};

CUresult find_error_text(CUresult code, const char* ErrorText::*field, const char** out) {
  *out = nullptr;
  for (const ErrorText& text : error_texts) {
    if (text.code == code) *out = text.*field;
  }
  return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult cuGetErrorName(CUresult code, const char** name) {
  return find_error_text(code, &ErrorText::name, name);
}

CUresult cuGetErrorString(CUresult code, const char** description) {
  return find_error_text(code, &ErrorText::description, description);
}
