// Dithering is unbiased with the noise that training really uses, and plain rounding is not.
#include "base/size.h"
#include "num/dither.h"
#include "num/format.h"
#include "support/harness.h"

enum { DRAWS = 100000 };

// Each value lies between two neighbours, `spacing` apart, and well away from the middle.
static const struct {
    Format format;
    float value, spacing;
} CASES[] = {
    {FORMAT_INT8, 0.03F, 1},    {FORMAT_INT8, -0.3F, 1},         {FORMAT_INT8, 126.8F, 1},
    {FORMAT_E4M3, 300, 32},     {FORMAT_E4M3, -1.03F, 0x1p-3F},  {FORMAT_E4M3, 2e-4F, 0x1p-9F},
    {FORMAT_E5M2, 4.2F, 1},     {FORMAT_E5M2, -3e-6F, 0x1p-16F}, {FORMAT_BF16, 1.001F, 0x1p-7F},
    {FORMAT_FP16, 1024.25F, 1},
};

// The directions in which training's rounding errors add up.
enum { ALONG_COLUMNS, ALONG_ROWS, ALONG_STEPS, ALONG_STREAMS, DIRECTIONS };

static uint32_t noise_at(int direction, uint32_t index, DitherUse use) {
    const uint32_t key = dither_row_key(direction == ALONG_STEPS ? dither_mix(index) : 12345,
                                        direction == ALONG_STREAMS ? index : 3, use,
                                        direction == ALONG_ROWS ? index : 7);
    return dither_noise(key, direction == ALONG_COLUMNS ? index : 5);
}

START_TEST(dithering_is_unbiased_where_rounding_is_not) {
    const Format format = CASES[_i].format;
    const float value = CASES[_i].value;
    // A draw's standard deviation is at most half the spacing. Allow five standard errors.
    const double limit = 5 * (CASES[_i].spacing / 2) / sqrt(DRAWS);
    ck_assert_double_gt(fabsf(format_round(format, value) - value), 3 * limit);
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        double sum = 0;
        for (uint32_t i = 0; i < DRAWS; i++) {
            sum += format_round_dithered(format, value, noise_at(direction, i, 0));
        }
        ck_assert_double_eq_tol(sum / DRAWS, value, limit);
    }
}
END_TEST

START_TEST(over_all_noise_the_mean_is_the_value) {
    double sum = 0;
    double farthest = 0;
    for (uint32_t noise = 0; noise < 65536; noise++) {
        const float rounded = format_round_dithered(CASES[_i].format, CASES[_i].value, noise);
        sum += rounded;
        farthest = fmax(farthest, fabsf(rounded - CASES[_i].value));
    }
    ck_assert_double_eq_tol(sum / 65536, CASES[_i].value, CASES[_i].spacing / 65536);
    ck_assert_double_lt(farthest, CASES[_i].spacing);
}
END_TEST

static double centred(uint32_t noise) {
    return (noise - 32767.5) / 65536 * sqrt(12); // of variance 1
}

// Errors that moved together would add up as a bias does.
START_TEST(neighbours_and_uses_are_uncorrelated) {
    const uint32_t lags[] = {1, 2, 3, 16, 128};
    for (int lag = 0; lag <= COUNT_OF(lags); lag++) {
        double sum = 0;
        for (uint32_t i = 0; i < DRAWS; i++) {
            const uint32_t other = lag < COUNT_OF(lags)
                                       ? noise_at(_i, i + lags[lag], DITHER_INPUT_GRADIENT)
                                       : noise_at(_i, i, DITHER_WEIGHT_GRADIENT);
            sum += centred(noise_at(_i, i, DITHER_INPUT_GRADIENT)) * centred(other);
        }
        ck_assert_double_eq_tol(sum / DRAWS, 0, 5 / sqrt(DRAWS));
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, dithering_is_unbiased_where_rounding_is_not, 0, COUNT_OF(CASES));
    tcase_add_loop_test(tests, over_all_noise_the_mean_is_the_value, 0, COUNT_OF(CASES));
    tcase_add_loop_test(tests, neighbours_and_uses_are_uncorrelated, 0, DIRECTIONS);
}
