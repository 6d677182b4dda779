// The kernels of codec.h in the host's memory.
#pragma once

#include "dist/codec.h"

void host_encode(const Encode *op);
void host_decode(const Decode *op);
void host_blend(const Blend *op);
