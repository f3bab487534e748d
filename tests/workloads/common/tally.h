// A workload's own count of what it did: the known answer. It asks the simulator nothing.
#pragma once

#include <stdbool.h>

#include "api/types.h"

// Where memory is: a device ordinal, or this.
enum { PINNED = -1 };

typedef struct {
    void *address;
    size_t bytes;
    int place;
} Block;

typedef enum { SYNC_STREAM, SYNC_EVENT, SYNC_DEVICE } SyncKind;

void tally_allocation(Block block);
void tally_free(Block block);
void tally_failure(Block block, int code);
// `name` must last until the tally is printed. NULL counts a launch without a name.
void tally_launch(const char *name);
void tally_graph_launch(void);
void tally_copy(CopyKind direction, size_t bytes);
void tally_sync(SyncKind kind);
// Starts again from zero, in the child of a fork.
void tally_forget_parent(void);

// One line of JSON on stdout.
void tally_print(bool with_failures);
// The same without the braces, for a caller that has members of its own to add.
void tally_print_members(bool with_failures);
