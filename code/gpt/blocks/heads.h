// What both kinds of attention block do between their matmuls: treat a row of heads, and attend.
#pragma once

#include "gpt/blocks/blocks.h"
#include "gpt/pass.h"

enum { QUERY, KEY, VALUE, GATE }; // the runs of heads in a row

// The block's options.
typedef struct {
    AttentionOptions attention;
    HeadRun runs[MAX_HEAD_RUNS];
} HeadOptions;

// Its tensors. The heads themselves are the stage's `opened`.
typedef struct {
    float *inverses; // [T, heads of every run], if any is normalised
    Tensor normed;   // queries and keys before their gains, if training needs them
    Tensor attended;
    float *log_sums;
    Tensor widened[2]; // an fp8 cache's keys and values in bf16, as attention takes them
    Tensor d_attended, d_heads;
} HeadTensors;

// Begins the block, with a matmul for the runs.
void heads_add(Structure *model, const BlockKind *kind, NormKind norm, const HeadOptions *options);

// Carves all of a stage's tensors but `d_closing`.
void heads_take(Stage *stage, Arena *kept, Arena *passing);

// The columns of one run, in the heads or in their gradient.
Tensor heads_run(const Stage *stage, Tensor heads, int run);

// From the opening matmul's product to `attended`.
void heads_attend(const Stage *stage, Tensor product);

// From `d_attended`, and from whatever `d_heads` has for the gates, to the opening matmul's dY.
Gradient heads_differentiate(const Stage *stage);

// Entries of a BlockKind.
void heads_describe_work(const Block *block, const ModelPlan *plan, Workload *workload);
void heads_take_cache(const Block *block, const ModelPlan *plan, Arena *arena, BlockCache *cache);
