// Signals as requests to stop, for work that has something to save or to tidy.
#pragma once

// From now on these are only noted: SIGINT and SIGTERM, and the notices that come from a closed
// terminal, a limit or a scheduler, unless they were ignored at the start. A second SIGINT or
// SIGTERM ends the process at once.
void interrupt_catch(void);

// The first signal that asked to stop, or 0.
int interrupt_signal(void);
