// Twins of CUDA's keywords and built-in functions. Warp operations must name all 32 lanes.
#pragma once

#include "emulator/machine.h"

#include <vector_functions.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the names are CUDA's

#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#undef __shared__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __grid_constant__
#pragma GCC poison __shared__ // it would become a local variable; use SHARED

using std::max;
using std::min;

namespace emulator {

inline unsigned lane() {
    return running_thread % WARP_LANES;
}

inline void check_mask(unsigned mask, Site site) {
    if (mask != ALL_LANES) {
        fault("%s:%d: a warp operation must name every lane", site.file, site.line);
    }
}

struct Exchange {
    uint64_t given, taken;
    unsigned source; // the lane to take from
};

WarpOperation exchange, meet, reduce_max, ballot;

template <typename T>
T exchanged(WarpOperation *operation, unsigned mask, T value, unsigned source, Site site) {
    static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8));
    check_mask(mask, site);
    Exchange operands = {0, 0, source % WARP_LANES};
    memcpy(&operands.given, &value, sizeof value);
    warp_operation(operation, &operands, site);
    memcpy(&value, &operands.taken, sizeof value);
    return value;
}

// Floating-point atomics would make results depend on the order of threads, so they have no twin.
template <typename T> T replace(T *address, T value) {
    static_assert(std::is_integral_v<T> && sizeof(T) >= 4);
    const T old = *address;
    *address = value;
    return old;
}

template <typename T> using Exactly = std::common_type_t<T>; // takes no part in deduction

} // namespace emulator

inline void __syncthreads(emulator::Site site = {}) {
    emulator::block_barrier(site);
}

inline void __syncwarp(unsigned mask = ALL_LANES, emulator::Site site = {}) {
    emulator::check_mask(mask, site);
    emulator::warp_operation(emulator::meet, nullptr, site);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, unsigned source, unsigned width = WARP_LANES,
              emulator::Site site = {}) {
    const unsigned first = emulator::lane() / width * width;
    return emulator::exchanged(emulator::exchange, mask, value, first + source % width, site);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flipped, unsigned width = WARP_LANES,
                  emulator::Site site = {}) {
    const unsigned self = emulator::lane();
    const unsigned source = (self ^ flipped) > (self | (width - 1)) ? self : self ^ flipped;
    return emulator::exchanged(emulator::exchange, mask, value, source, site);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, unsigned width = WARP_LANES,
                   emulator::Site site = {}) {
    const unsigned self = emulator::lane();
    const unsigned source = self + distance > (self | (width - 1)) ? self : self + distance;
    return emulator::exchanged(emulator::exchange, mask, value, source, site);
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value, emulator::Site site = {}) {
    return emulator::exchanged(emulator::reduce_max, mask, value, 0, site);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, emulator::Site site = {}) {
    return emulator::exchanged(emulator::ballot, mask, unsigned{vote}, 0, site);
}

inline bool __any_sync(unsigned mask, bool vote, emulator::Site site = {}) {
    return __ballot_sync(mask, vote, site) != 0;
}

inline bool __all_sync(unsigned mask, bool vote, emulator::Site site = {}) {
    return __ballot_sync(mask, vote, site) == ALL_LANES;
}

template <typename T> T atomicAdd(T *address, emulator::Exactly<T> value) {
    return emulator::replace<T>(address, *address + value);
}

template <typename T> T atomicOr(T *address, emulator::Exactly<T> value) {
    return emulator::replace<T>(address, *address | value);
}

template <typename T> T atomicMax(T *address, emulator::Exactly<T> value) {
    return emulator::replace(address, max(*address, value));
}

template <typename T> T atomicMin(T *address, emulator::Exactly<T> value) {
    return emulator::replace(address, min(*address, value));
}

template <typename T> T __ldg(const T *address) {
    return *address;
}

template <typename T> T __ldcg(const T *address) {
    return *address;
}

// Each hex digit of `selector` picks one of the eight bytes of high:low.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    const uint64_t bytes = uint64_t{high} << 32 | low;
    uint32_t picked = 0;
    for (int i = 0; i < 4; i++) {
        picked |= static_cast<uint32_t>(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    }
    return picked;
}

inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}

inline int __ffs(int bits) {
    return __builtin_ffs(bits);
}

// Saturates, and takes NaN to 0.
inline int __float2int_rn(float x) {
    return std::isnan(x) ? 0 : static_cast<int>(std::clamp<double>(rintf(x), INT32_MIN, INT32_MAX));
}

inline float __fmul_rn(float a, float b) {
    return a * b;
}

inline float __fadd_rn(float a, float b) {
    return a + b;
}

// What a float sum loses is itself a float, and tells which way it was rounded.
inline float __fadd_rd(float a, float b) {
    const float sum = a + b;
    const float of_b = sum - a;
    return (a - (sum - of_b)) + (b - of_b) < 0 ? nextafterf(sum, -INFINITY) : sum;
}

inline float __fmul_rz(float a, float b) {
    const double exact = double{a} * b;
    const auto nearest = static_cast<float>(exact);
    return fabs(nearest) > fabs(exact) ? nextafterf(nearest, 0) : nearest;
}

// Takes NaN to 0.
inline float __saturatef(float x) {
    return x > 0 ? std::min(x, 1.0F) : 0;
}

// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
