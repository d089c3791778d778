// libnvidia-ml.so.1, as far as PyTorch opens it: for its out-of-memory message.
// nvmlInit is left out on purpose: PyTorch then counts devices through the runtime, with no warning.
enum { kSuccess = 0, kNotSupported = 3 };

int nvmlInit_v2(void) { return kSuccess; }
int nvmlDeviceGetHandleByPciBusId_v2(void) { return kSuccess; }
int nvmlDeviceGetGpuFabricInfoV(void) { return kSuccess; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return kNotSupported; }

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 13000;
  return kSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count, void* processes) {
  *count = 0;
  return kSuccess;
}
