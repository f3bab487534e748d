// Modules and libraries. Their code is ignored, and each holds a kernel of every name.
#include "driver/internal.h"

typedef struct Kernel {
    struct Kernel *next;
    char function; // its address is the kernel's second handle, the CUfunction
    char name[];
} Kernel;

typedef struct {
    Kernel *kernels;
} ModuleState;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int drv_module_load(Module *result, const void *image UNUSED) {
    *result = zeroed(sizeof(ModuleState));
    return SUCCESS;
}

int drv_library_load(Module *result, const void *image, void *jit_options UNUSED,
                     void **jit_values UNUSED, unsigned jit_count UNUSED, void *options UNUSED,
                     void **values UNUSED, unsigned count UNUSED) {
    return drv_module_load(result, image);
}

int drv_module_function(Function *result, Module handle, const char *name) {
    ModuleState *module = handle;
    if (!module || !name)
        return INVALID_VALUE;
    HOLD(&lock);
    Kernel *kernel = module->kernels;
    while (kernel && strcmp(kernel->name, name) != 0)
        kernel = kernel->next;
    if (!kernel) {
        kernel = zeroed(sizeof *kernel + strlen(name) + 1);
        strcpy(kernel->name, name);
        kernel->next = module->kernels;
        module->kernels = kernel;
    }
    *result = kernel;
    return SUCCESS;
}

int drv_kernel_function(Function *result, Function kernel) {
    if (!kernel)
        return INVALID_HANDLE;
    *result = &((Kernel *)kernel)->function;
    return SUCCESS;
}
