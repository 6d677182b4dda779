// The twin of code/cuda/launch.cuh, which it hides from the host compiler.
#pragma once

#include "emulator/intrinsics.h"

#include <tuple>

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape &shape,
            const Arguments &...arguments) {
    static_assert((std::is_trivially_copyable_v<Parameters> && ...));
    static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too many bytes of arguments");
    const std::tuple<Parameters...> copies(arguments...);
    emulator::submit(reinterpret_cast<const void *>(kernel), shape,
                     [kernel, copies] { std::apply(kernel, copies); });
}

template <typename... Parameters>
cudaError_t allow_shared_bytes(void (*kernel)(Parameters...), size_t bytes) {
    return emulator::allow_shared_bytes(reinterpret_cast<const void *>(kernel), bytes);
}

#define SHARED(name, ...)                                                                          \
    static char name##_declaration;                                                                \
    auto &name = *static_cast<TypeOf<__VA_ARGS__> *>(                                              \
        emulator::static_shared_memory(&name##_declaration, sizeof(__VA_ARGS__)))

template <typename T> T *dynamic_shared() {
    return static_cast<T *>(emulator::dynamic_shared_memory());
}
