#include "emulator/short_sums.h"

namespace emulator {
namespace {

using Words = int32_t __attribute__((vector_size(sizeof(Floats))));

constexpr int KEPT_BITS = 13;
constexpr int32_t EXPONENT_BITS = 0x7f800000;

float least_normal(Format format) {
    return format == FORMAT_E4M3 ? 0x1p-6F : 0x1p-14F;
}

// Replaces each value by two to its exponent, which is at least `least`; but 0 stays.
void keep_power(Floats &values, float least) {
    const Floats power = reinterpret_cast<Floats>(reinterpret_cast<Words>(values) & EXPONENT_BITS);
    values = power > 0 && power < least ? least : power;
}

} // namespace

void add_short_group(Floats &sums, Format a_format, const float *a, Format b_format,
                     const Floats *b, int terms) {
    Floats plain = sums;
    Floats top = sums;
    keep_power(top, 0);
    for (int k = 0; k < terms; k++) {
        Floats a_power = Floats{} + a[k];
        Floats b_power = b[k];
        keep_power(a_power, least_normal(a_format));
        keep_power(b_power, least_normal(b_format));
        top = a_power * b_power > top ? a_power * b_power : top;
        plain += a[k] * b[k];
    }
    const Words finite = plain - plain == 0;
    const Floats last_place = (finite && top > 0 ? top : 1) / (1 << KEPT_BITS);
    const Floats to_places = 1 / last_place;
    Words places = __builtin_convertvector(finite ? sums * to_places : 0, Words);
    for (int k = 0; k < terms; k++) {
        places += __builtin_convertvector(finite ? a[k] * b[k] * to_places : 0, Words);
    }
    const Words sum = reinterpret_cast<Words>(__builtin_convertvector(places, Floats) * last_place);
    sums = finite ? reinterpret_cast<Floats>(sum & -(1 << (23 - KEPT_BITS))) : plain;
}

} // namespace emulator
