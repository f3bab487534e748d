// A hash table keyed by address. Its entries are the first member of the caller's own structs.
// The caller does the locking.
#pragma once

#include <stddef.h>

typedef struct Entry {
    const void *key;
    struct Entry *next;
} Entry;

typedef struct {
    Entry **buckets;
    size_t bucket_count, entry_count;
} Table;

void table_insert(Table *table, Entry *entry);
void *table_find(const Table *table, const void *key);
void table_remove(Table *table, Entry *entry);
// `visit` may remove the entry that it is given.
void table_each(Table *table, void (*visit)(void *entry, void *argument), void *argument);
