// SIGINT and SIGTERM as requests to stop, for work that has something to save or to tidy.
#pragma once

// From now on the first such signal is only noted; a second ends the process at once.
void interrupt_catch(void);

// The signal that asked to stop, or 0.
int interrupt_signal(void);
