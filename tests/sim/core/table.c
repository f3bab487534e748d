#include "core/table.h"

#include "core/util.h"

static Entry **bucket(const Table *table, const void *key) {
    // The keys are aligned addresses, so take the well-mixed top bits of a Fibonacci hash.
    uint64_t hash = (uintptr_t)key * 0x9e3779b97f4a7c15;
    return &table->buckets[hash >> (64 - __builtin_ctzl(table->bucket_count))];
}

static void insert_into(void *entry, void *table) { table_insert(table, entry); }

static void grow(Table *table) {
    Table larger = {.bucket_count = table->bucket_count ? table->bucket_count * 2 : 256};
    larger.buckets = zeroed(larger.bucket_count * sizeof *larger.buckets);
    table_each(table, insert_into, &larger);
    free(table->buckets);
    *table = larger;
}

void table_insert(Table *table, Entry *entry) {
    if (table->entry_count == table->bucket_count)
        grow(table);
    Entry **head = bucket(table, entry->key);
    entry->next = *head;
    *head = entry;
    table->entry_count++;
}

void *table_find(const Table *table, const void *key) {
    Entry *entry = table->buckets ? *bucket(table, key) : NULL;
    while (entry && entry->key != key)
        entry = entry->next;
    return entry;
}

void table_remove(Table *table, Entry *entry) {
    Entry **link = bucket(table, entry->key);
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    table->entry_count--;
}

void table_each(Table *table, void (*visit)(void *entry, void *argument), void *argument) {
    for (size_t i = 0; i < table->bucket_count; i++)
        for (Entry *entry = table->buckets[i], *next; entry; entry = next) {
            next = entry->next;
            visit(entry, argument);
        }
}
