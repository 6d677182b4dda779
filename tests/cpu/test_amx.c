#include "amx_model.h"
#include "in_software.h"

#define AMX_CONFIGURE model_configure
#define AMX_RELEASE model_release
#define AMX_ZERO model_zero
#define AMX_LOAD model_load
#define AMX_STREAM model_stream
#define AMX_STORE model_store
#define AMX_INT8(...) model_multiply(model_int8_row, __VA_ARGS__)
#define AMX_BF16(...) model_multiply(model_bf16_row, __VA_ARGS__)

#define isa_amx isa_in_software
#include "cpu/isa/amx.c" // NOLINT(bugprone-suspicious-include)
