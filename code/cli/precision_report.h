// What `octet precision` prints.
#pragma once

#include "cli/command.h"
#include "measure/precision_probe.h"

void precision_print(const Probe *probe, const ProbeTable *table);

// The same, as keys of the command's result.
Status precision_result(const Probe *probe, const ProbeTable *table, Invocation *call);
