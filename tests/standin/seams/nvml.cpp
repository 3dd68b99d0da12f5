// The few NVML functions that PyTorch's allocator calls. They report no fabric and no processes.
#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  *device = nullptr;
  return 0;
}

// Leaves the caller's default value, "not supported", unchanged.
int nvmlDeviceGetGpuFabricInfoV(void*, void*) { return 0; }

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}

// PyTorch only looks these up.
constexpr int kNotSupported = 3;
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2() { return kNotSupported; }
}
#pragma GCC visibility pop
