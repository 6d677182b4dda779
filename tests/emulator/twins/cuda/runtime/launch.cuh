// The twin of code/cuda/runtime/launch.cuh, which it hides from the host compiler.
#pragma once

#include "emulator/intrinsics.h"

#include <tuple>

namespace emulator {

template <typename T> void append_words(std::vector<uint64_t> &words, const T &given) {
    // Outside a union, GCC 12 clears the wrong bytes after a long array of padded structs.
    union {
        T value;
    } argument = {given};
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&argument);
#endif
    for (size_t offset = 0; offset + sizeof(uint64_t) <= sizeof(T); offset += sizeof(uint64_t)) {
        memcpy(&words.emplace_back(), reinterpret_cast<char *>(&argument) + offset,
               sizeof(uint64_t));
    }
}

} // namespace emulator

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape &shape,
            const Arguments &...arguments) {
    static_assert((std::is_trivially_copyable_v<Parameters> && ...));
    static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too many bytes of arguments");
    const std::tuple<Parameters...> copies(arguments...);
    EmulatorLaunch record = {shape, [kernel, copies] { std::apply(kernel, copies); }, {}};
    (emulator::append_words<Parameters>(record.argument_words, arguments), ...);
    emulator::submit(reinterpret_cast<const void *>(kernel), std::move(record));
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
