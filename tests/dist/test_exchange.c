// The codes, the sums that are made of them, and the meetings of a team.
#include "base/random.h"
#include "device/device.h"
#include "dist/exchange.h"
#include "dist/host_codec.h"
#include "support/harness.h"
#include "support/mail.h"
#include "support/thread_ranks.h"

enum { PATIENCE = 300, MOST_RANKS = 7, FLOATS = 20011, GAP_FIRST = 5000, GAP_END = 5064 };

static const Span SPANS[] = {{0, GAP_FIRST}, {GAP_END, FLOATS - GAP_END}};

static float term(int rank, int round, int64_t index) {
    return random_normal(random_bits((uint64_t)rank, (uint64_t)round), (uint64_t)index);
}

static void round_trip(Compression kind, uint64_t key, float *values) {
    float codes[BLOCK_VALUES];
    host_encode(&(Encode){.kind = kind,
                          .blocks = 1,
                          .values = values,
                          .count = BLOCK_VALUES,
                          .key = key,
                          .codes = (uint8_t *)codes});
    host_decode(&(Decode){kind, (uint8_t *)codes, values, BLOCK_VALUES});
}

START_TEST(a_value_that_is_not_finite_is_noticed_anywhere) {
    for (int at = 0; at < BLOCK_VALUES; at++) {
        float values[BLOCK_VALUES] = {1, -2};
        values[at] = at % 2 == 0 ? NAN : -INFINITY;
        round_trip((Compression)_i, 1, values);
        ck_assert(!is_finite(values[at]));
    }
}
END_TEST

START_TEST(zeros_and_denormals_stay_negligible) {
    float values[BLOCK_VALUES] = {0, 1e-42F};
    round_trip((Compression)_i, 1, values);
    for (int i = 0; i < BLOCK_VALUES; i++) {
        ck_assert_float_le(fabsf(values[i]), 1e-38F);
    }
}
END_TEST

// A code is 0 or 1 here, so the mean of 4000 has a deviation of sqrt(0.3 * 0.7 / 4000) = 0.007.
START_TEST(int8_keeps_what_is_under_half_a_step_on_average) {
    enum { DRAWS = 4000 };
    double mean = 0;
    for (uint64_t key = 0; key < DRAWS; key++) {
        float values[BLOCK_VALUES] = {127, 0.3F};
        round_trip(COMPRESS_INT8, random_bits(1, key), values);
        ck_assert_float_eq(values[0], 127);
        mean += values[1] / DRAWS;
    }
    ck_assert_double_eq_tol(mean, 0.3, 0.03);
}
END_TEST

typedef struct {
    Compression compress;
    int rounds;
    double totals[MOST_RANKS][FLOATS]; // of each rank's results over the rounds
    size_t sent_bytes, planned_bytes;  // by rank 0 in a round
} Sums;

static void sum_rounds(Team *team, void *context) {
    Sums *sums = context;
    const RankPlace place = team_place(team);
    const ExchangePlan plan = {sums->compress, place, SPANS, COUNT_OF(SPANS)};
    float values[FLOATS];
    Backend *backend;
    Link *link;
    Exchange *exchange;
    ASSERT_OK(device_open(&(DeviceChoice){"cpu", .threads = 1}, &backend));
    ASSERT_OK(device_open_link(backend, team, &link));
    ASSERT_OK(exchange_create(backend, link, &plan, values, &exchange));
    for (int round = 0; round < sums->rounds; round++) {
        // The upper buckets leave before the lower values exist.
        exchange_begin(exchange, (uint64_t)round);
        for (int64_t i = FLOATS - 1; i >= 0; i--) {
            values[i] = term(place.rank, round, i);
            exchange_release(exchange, i);
        }
        ASSERT_OK(link->ops->finish(link));
        for (int64_t i = 0; i < FLOATS; i++) {
            sums->totals[place.rank][i] += values[i];
        }
    }
    if (place.rank == 0) {
        sums->sent_bytes = ((Mail *)team->host)->sent_bytes / (size_t)sums->rounds;
        sums->planned_bytes = exchange_sent_bytes(&plan);
    }
    link_close(link);
    exchange_destroy(exchange);
    backend_close(backend);
}

static const Sums *summed(Compression compress, int ranks, int rounds) {
    static Sums sums;
    sums = (Sums){.compress = compress, .rounds = rounds};
    run_ranks(ranks, PATIENCE, sum_rounds, &sums);
    return &sums;
}

// The root mean square error of the totals, which must be the same on every rank.
static double error_of(const Sums *sums, int ranks) {
    double squares = 0;
    bool same = true;
    for (int64_t i = 0; i < FLOATS; i++) {
        const bool in_gap = i >= GAP_FIRST && i < GAP_END; // where each rank keeps its own
        double exact = 0;
        for (int rank = 0; rank < (in_gap ? 1 : ranks); rank++) {
            same &= sums->totals[rank][i] == sums->totals[0][i];
            for (int round = 0; round < sums->rounds; round++) {
                exact += term(rank, round, i);
            }
        }
        squares += pow(sums->totals[0][i] - exact, 2);
    }
    ck_assert(same);
    return sqrt(squares / FLOATS);
}

// Each of the two roundings errs by about 2^-9 of a value in bf16. In int8 a block's peak is about
// 2.8 deviations, and dithering errs by 0.41 of a 127th of that: 0.009.
START_TEST(every_rank_gets_the_same_sum) {
    static const double BOUNDS[] = {[COMPRESS_NONE] = 1e-7, 0.003, 0.015};
    for (int ranks = 1; ranks <= 3; ranks++) {
        const double error = error_of(summed((Compression)_i, ranks, 1), ranks) / sqrt(ranks);
        ck_assert_double_lt(error, BOUNDS[_i]);
    }
}
END_TEST

// One round of signs errs by 0.6 of a value at each of its two stages. Without feedback that would
// grow with the root of the rounds, to 5.5 deviations of a sum after 40.
START_TEST(the_errors_of_signs_do_not_add_up) {
    ck_assert_double_lt(error_of(summed(COMPRESS_SIGN, 3, 40), 3) / sqrt(3), 2);
}
END_TEST

// Padding adds at most a block for each rank to the last bucket of a span.
START_TEST(a_rank_sends_under_twice_the_compressed_array) {
    const Compression compress = (Compression)_i;
    for (int ranks = 2; ranks <= MOST_RANKS; ranks += 5) {
        const Sums *sums = summed(compress, ranks, 1);
        const int64_t blocks = FLOATS / BLOCK_VALUES + COUNT_OF(SPANS) * ranks;
        ck_assert_uint_eq(sums->sent_bytes, sums->planned_bytes);
        ck_assert_uint_lt(sums->sent_bytes, (size_t)(2 * blocks * block_bytes(compress)));
    }
}
END_TEST

static void fail_in_different_places(Team *team, void *context) {
    (void)context;
    double values[] = {team_place(team).rank, 1};
    ASSERT_OK(team_sum(team, STATUS_OK, values, 2));
    ck_assert(values[0] == 3 && values[1] == 3);
    Status status = BAD_INPUT("the disk is full");
    if (team_place(team).rank != 2) {
        error_set("all is well");
        status = team_broadcast(team, values, sizeof values);
    }
    ASSERT_ERROR(team_settle(team, status), STATUS_BAD_INPUT, "rank 2: the disk is full");
    ASSERT_OK(team_agree(team, STATUS_OK));
}

START_TEST(the_failure_of_one_rank_reaches_all) {
    run_ranks(3, PATIENCE, fail_in_different_places, NULL);
}
END_TEST

static void wait_in_vain(Team *team, void *context) {
    (void)context;
    if (team_leads(team)) {
        ASSERT_ERROR(team_agree(team, STATUS_OK), STATUS_FAILED, "distributed.timeout = 0.1");
        ck_assert(team->broken);
        ASSERT_ERROR(team_settle(team, STATUS_FAILED), STATUS_FAILED, "distributed.timeout");
    }
}

START_TEST(a_missing_rank_breaks_the_team) {
    run_ranks(2, 0.1, wait_in_vain, NULL);
}
END_TEST

START_TEST(shares_cover_the_work_once_and_never_grow_as_it_shrinks) {
    for (int64_t count = 1; count < 20; count++) {
        int64_t next = 0;
        for (RankPlace place = {0, 7}; place.rank < place.ranks; place.rank++) {
            const Span share = share_of(place, count);
            ck_assert_int_eq(share.first, next);
            ck_assert_int_le(share_of(place, count - 1).count, share.count);
            next += share.count;
        }
        ck_assert_int_eq(next, count);
    }
}
END_TEST

void add_tests(TCase *tests) {
    const int end = COMPRESS_SIGN + 1;
    tcase_add_loop_test(tests, a_value_that_is_not_finite_is_noticed_anywhere, COMPRESS_BF16, end);
    tcase_add_loop_test(tests, zeros_and_denormals_stay_negligible, COMPRESS_BF16, end);
    tcase_add_test(tests, int8_keeps_what_is_under_half_a_step_on_average);
    tcase_add_loop_test(tests, every_rank_gets_the_same_sum, COMPRESS_NONE, COMPRESS_SIGN);
    tcase_add_test(tests, the_errors_of_signs_do_not_add_up);
    tcase_add_loop_test(tests, a_rank_sends_under_twice_the_compressed_array, COMPRESS_BF16, end);
    tcase_add_test(tests, the_failure_of_one_rank_reaches_all);
    tcase_add_test(tests, a_missing_rank_breaks_the_team);
    tcase_add_test(tests, shares_cover_the_work_once_and_never_grow_as_it_shrinks);
}
