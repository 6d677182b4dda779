#include "data/text/selection.h"

#include "base/log.h"
#include "base/memory.h"
#include "data/text/charset.h"
#include "data/text/chunks.h"

#include <stdio.h>
#include <strings.h>

enum { MOST_LISTED = 8 };

// Logs the files that are marked as left out, and removes them.
static void leave_out(InputList *list, const char *reason) {
    char names[1024] = "";
    int64_t count = 0;
    for (const Input *input = list->items; input < list->items + list->count; input++) {
        const size_t used = strlen(names);
        if (input->is_left_out && count++ < MOST_LISTED) {
            snprintf(names + used, sizeof names - used, "%s%s", used > 0 ? ", " : "", input->path);
        }
    }
    if (count > 0 && !list->quiet) {
        log_line("left out %lld file(s) %s: %s%s", (long long)count, reason, names,
                 count > MOST_LISTED ? ", ..." : "");
    }
    inputs_remove_left_out(list);
}

// Such as dataset_info.json or package.json: one object, which is no document and no example.
static Status holds_settings(const Input *input, const RowFields *fields, bool *holds) {
    RowsAhead ahead;
    const Status status = rows_look_ahead(input, 1, fields, &ahead);
    *holds = status == STATUS_OK && ahead.is_only_row && ahead.kind == LINE_OTHER;
    return status == STATUS_FAILED ? status : STATUS_OK; // a bad row is named when it is read
}

static Status mark_if_not_data(Input *input, const RowFields *fields) {
    if (input->is_named || input->kind != INPUT_DOCUMENTS || input->size <= 0) {
        return STATUS_OK;
    }
    return container_named(input->path) == CONTAINER_JSON
               ? holds_settings(input, fields, &input->is_left_out)
               : reader_finds_binary(input->path, fields, &input->is_left_out);
}

static bool is_readme(const Input *input) {
    return !input->is_named && strcasecmp(basename(input->path), "README.md") == 0;
}

static void mark_readmes_beside_rows(InputList *list) {
    int64_t with_rows = 0;
    int64_t with_text = 0;
    for (const Input *input = list->items; input < list->items + list->count; input++) {
        if (!input->is_left_out && !is_readme(input) && input->size != 0) {
            ++*(container_named(input->path) != CONTAINER_TEXT ? &with_rows : &with_text);
        }
    }
    for (Input *input = list->items; input < list->items + list->count; input++) {
        input->is_left_out |= with_rows > 0 && with_text == 0 && is_readme(input);
    }
}

static bool leaves_nothing(const InputList *list) {
    bool leaves_some = false;
    for (int64_t i = 0; i < list->count; i++) {
        leaves_some |= !list->items[i].is_left_out && list->items[i].size != 0;
    }
    return !leaves_some;
}

static void unmark(InputList *list) {
    for (int64_t i = 0; i < list->count; i++) {
        list->items[i].is_left_out = false;
    }
}

Status inputs_select(Paths paths, const RowFields *fields, bool documents_only, InputList *list) {
    TRY(inputs_find(paths, documents_only, list));
    if (list->count == 0 || charset_is_raw(fields->encoding)) {
        return STATUS_OK;
    }
    for (int64_t i = 0; i < list->count; i++) {
        TRY(mark_if_not_data(&list->items[i], fields));
    }
    mark_readmes_beside_rows(list);
    if (leaves_nothing(list)) {
        unmark(list); // so that the first is refused, with the reason
    }
    leave_out(list, "that are not text or rows of data");
    return STATUS_OK;
}

Status inputs_keep_apart(InputList *train, InputList *val) {
    if (train->count == 0 || val->count == 0) {
        return STATUS_OK;
    }
    TRY(inputs_mark_repeats(val, train));
    if (!leaves_nothing(train)) {
        leave_out(train, "from training, as data.val has them");
        return STATUS_OK;
    }
    unmark(train);
    TRY(inputs_mark_repeats(train, val));
    const bool are_same = leaves_nothing(val);
    for (int64_t i = 0; are_same && i < val->count; i++) {
        if (val->items[i].is_left_out) {
            return BAD_INPUT("%s is in both data.train and data.val, which have nothing else; "
                             "leave data.val unset to hold out the end of the data",
                             val->items[i].path);
        }
    }
    leave_out(val, "from validation, as data.train has nothing else");
    return STATUS_OK;
}
