// A driver from before CUDA 12, which has only the first version of the lookup.
extern "C" int cuGetProcAddress() { return 0; }
