// A libcuda.so.1 that has no GPU to offer, and reports the code that needs one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

enum { NO_DEVICE = 100 };
void (*ptx_report)(const char *caller, int is_launch);

static int refuse(void *caller, int is_launch) {
    Dl_info place = {""};
    dladdr(caller, &place);
    if (ptx_report) ptx_report(place.dli_fname, is_launch);
    return NO_DEVICE;
}

static int no_device(void) { return NO_DEVICE; }
static int start_runtime(void) { return refuse(__builtin_return_address(0), 0); }
static int launch(void) { return refuse(__builtin_return_address(0), 1); }

int cuInit(void) __attribute__((alias("no_device")));
int cuDriverGetVersion(int *version) { return *version = 99000, 0; }

int cuGetProcAddress(const char *name, void **function, int version);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    if (status) *status = 0;
    return cuGetProcAddress(name, function, version);
}
int cuGetProcAddress(const char *name, void **function, int version) {
    *function = no_device;
    // Only the runtime knows of these private tables.
    if (!strcmp(name, "cuGetExportTable")) *function = start_runtime;
    if (!strncmp(name, "cuLaunch", 8) || !strncmp(name, "cuModuleLoad", 12) || !strncmp(name, "cuLibraryLoad", 13)) *function = launch;
    if (!strcmp(name, "cuDriverGetVersion")) *function = cuDriverGetVersion;
    if (!strcmp(name, "cuGetProcAddress")) *function = version < 12000 ? (void *)cuGetProcAddress : cuGetProcAddress_v2;
    return 0;
}

// The runtime starts only once in a process. Where it is a shared library, these come before its own functions.
int __cudaPushCallConfiguration(void) __attribute__((alias("launch")));
int cudaLaunchKernel(void) __attribute__((alias("launch")));
int cudaLaunchKernelExC(void) __attribute__((alias("launch")));
