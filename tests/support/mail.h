// Ranks of one machine that talk through files in a folder. They may be threads or processes, and
// need no launcher: this stands in for MPI, and carries the double of NCCL.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "dist/collectives.h"

enum { MOST_MAIL_RANKS = 64 };

typedef struct {
    Collectives base; // in the host's memory
    char folder[512];
    int64_t sent[MOST_MAIL_RANKS], received[MOST_MAIL_RANKS]; // messages, by the other rank
    size_t sent_bytes;                                        // to other ranks
} Mail;

// The folder must exist, and hold no mail.
Mail mail_open(const char *folder, RankPlace place, double timeout);

// Messages between two ranks arrive in order. Sending never waits.
void mail_send(Mail *mail, int to, const void *bytes, size_t size);
bool mail_has_arrived(const Mail *mail, int from);

// Takes a message that has arrived. Aborts if it has another size.
void mail_take(Mail *mail, int from, void *bytes, size_t size);

#ifdef __cplusplus
}
#endif
