// libnvidia-ml.so.1 of driver 470: only the exports under nvml/, and no GPM.
#include "nvml/internal.h"

const Release RELEASE = {"470.256.02", 11040, .last_field = 160};
