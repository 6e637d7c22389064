/* Stands in for libcuda.so.1 and libnvrtc.so.12: 8 x H200 NVL that mitten can list, and that run nothing. */
#include <stddef.h>
#include <stdio.h>

enum { GPUS = 8, CAPABILITY_MAJOR = 75, HOST_NUMA_ID = 134 };

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = GPUS; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    /* mitten decodes the whole buffer. */
    for (int i = 0; i < size; i++) name[i] = 0;
    return snprintf(name, size, "NVIDIA H200 NVL") < 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)143166 << 20; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == CAPABILITY_MAJOR ? 9 : attribute == HOST_NUMA_ID ? -1 : 0;
    return 0;
}

/* mitten asks for every error's text on import. */
int cuGetErrorString(int code, const char **text) { *text = "stand-in"; return 0; }
const char *nvrtcGetErrorString(int code) { return "stand-in"; }
