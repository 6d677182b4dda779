#include "support/thread_ranks.h"

#include "support/harness.h"
#include "support/mail.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct {
    pthread_t thread;
    Mail mail;
    RankMain *main;
    void *context;
} Rank;

static void *serve(void *context) {
    Rank *rank = context;
    Team team;
    ASSERT_OK(team_create(&rank->mail.base, rank->mail.base.place, &team));
    rank->main(&team, rank->context);
    team_destroy(&team);
    return NULL;
}

void run_ranks(int ranks, double timeout, RankMain *rank_main, void *context) {
    char folder[] = "mail-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(folder));
    Rank all[MOST_MAIL_RANKS];
    for (int i = 0; i < ranks; i++) {
        all[i] = (Rank){.mail = mail_open(folder, (RankPlace){i, ranks}, timeout),
                        .main = rank_main,
                        .context = context};
        ck_assert_int_eq(pthread_create(&all[i].thread, NULL, serve, &all[i]), 0);
    }
    for (int i = 0; i < ranks; i++) {
        pthread_join(all[i].thread, NULL);
    }
}
