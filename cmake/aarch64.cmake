# Cross-compiles for 64-bit Arm Linux with Debian's gcc-aarch64-linux-gnu. Use it as
# --toolchain cmake/aarch64.cmake. The arm64 libraries are looked for under $OCTET_SYSROOT, a folder
# of unpacked packages, or without it among the system's own.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(triplet aarch64-linux-gnu)
set(CMAKE_C_COMPILER ${triplet}-gcc)
set(CMAKE_CXX_COMPILER ${triplet}-g++)

set(OCTET_SYSROOT "$ENV{OCTET_SYSROOT}" CACHE PATH "Where the arm64 libraries are unpacked")
set(libraries ${OCTET_SYSROOT}/usr/lib/${triplet})
set(ENV{PKG_CONFIG_LIBDIR} ${libraries}/pkgconfig)
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${OCTET_SYSROOT})
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/${triplet} -E LD_LIBRARY_PATH=${libraries})
