// The cases of the norms, and of the heads that are normalised and turned.
#include "selftest/rows.h"

static Approx mean_of_products(bool narrow, const Approx *a, const Approx *b, int64_t count) {
    return approx_mul(false, approx_dot(narrow, a, b, count),
                      approx_reciprocal(exactly((double)count)));
}

Approx normalize(bool narrow, const Approx *x, int64_t count, double epsilon, Approx *y) {
    const Approx mean_square = mean_of_products(narrow, x, x, count);
    const Approx inverse =
        approx_reciprocal(approx_sqrt(approx_add(false, mean_square, exactly(epsilon))));
    for (int64_t i = 0; i < count; i++) {
        y[i] = approx_mul(narrow, x[i], inverse);
    }
    return inverse;
}

void normalize_backward(bool narrow, const Approx *y, Approx inverse, int64_t count,
                        Approx *gradient) {
    const Approx along = mean_of_products(narrow, gradient, y, count);
    for (int64_t i = 0; i < count; i++) {
        const Approx radial = approx_mul(narrow, y[i], along);
        gradient[i] = approx_mul(narrow, approx_add(narrow, gradient[i], negated(radial)), inverse);
    }
}

// A norm is tried by groups, as in tscale, and over a whole row with a gain, as in llama.
typedef struct {
    Norm norm;
    int64_t width;
    Matrix gain;
} NormSetup;

static NormSetup new_norm(Trial *trial, const RowTrial *given) {
    const int64_t width = given->row->groups * GROUP_WIDTH;
    if (given->variant == 0) {
        return (NormSetup){{GROUP_WIDTH, GROUP_EPSILON, NULL, given->row->narrow}, .width = width};
    }
    const Input gain = new_floats(trial, 1, width + 32, FILL_PLAIN);
    return (NormSetup){
        {width + 32, 0.01F, gain.tensor.data, given->row->narrow}, width + 32, gain.values};
}

static void apply_gain(const NormSetup *setup, Approx *row) {
    for (int64_t c = 0; setup->norm.gain != NULL && c < setup->width; c++) {
        row[c] = approx_mul(setup->norm.narrow, row[c], *at(setup->gain, 0, c));
    }
}

void try_norm_forward(Trial *trial, const void *parameters) {
    const RowCase *row = ((const RowTrial *)parameters)->row;
    const NormSetup setup = new_norm(trial, parameters);
    const bool adds = row->fill != FILL_EDGES && row->product != FORMAT_FP16;
    const Input x =
        new_input(trial, FORMAT_FP32, row->tokens, setup.width, adds ? FILL_PLAIN : row->fill);
    const Input addend = new_product(trial, row, setup.width);
    const NormForward op = {
        .norm = setup.norm,
        .x = x.tensor,
        .addend = adds ? addend.tensor : (Tensor){0},
        .sum = row->aliased ? x.tensor : new_output(trial, FORMAT_FP32, row->tokens, setup.width),
        .out = new_row_output(trial, row, setup.width),
    };
    bind_rows(trial, row);
    trial->ops->norm_forward(trial->backend, &op);

    if (adds) {
        matrix_add(x.values, 1, addend.values);
    }
    expect_tensor(trial, "sum", op.sum, x.values);
    for (int64_t t = 0; t < row->tokens; t++) {
        for (int64_t c = 0; c < setup.width; c += op.norm.group) {
            Approx *group = at(x.values, t, c);
            normalize(row->narrow, group, op.norm.group, op.norm.epsilon, group);
        }
        apply_gain(&setup, at(x.values, t, 0));
    }
    expect_tensor(trial, "out", op.out, x.values);
    if (row->narrow) {
        expect_narrow(trial, "narrow out", op.out);
    }
}

static void expect_gain_gradient(Trial *trial, const NormBackward *op, Matrix before, Matrix dy,
                                 Matrix y) {
    const Matrix dy_by_column = matrix_transposed(trial, dy);
    const Matrix y_by_column = matrix_transposed(trial, y);
    for (int64_t c = 0; c < y.cols; c++) {
        const Approx sum =
            approx_dot(op->norm.narrow, at(dy_by_column, c, 0), at(y_by_column, c, 0), y.rows);
        const Approx old = loosened(*at(before, 0, c), summation_error(y.rows));
        *at(before, 0, c) = approx_add(false, old, sum);
    }
    expect_floats(trial, "d_gain", op->d_gain, before);
}

void try_norm_backward(Trial *trial, const void *parameters) {
    const RowCase *row = ((const RowTrial *)parameters)->row;
    const NormSetup setup = new_norm(trial, parameters);
    const Input x = new_input(trial, FORMAT_FP32, row->tokens, setup.width, FILL_UNEVEN);
    const Input dy = new_product(trial, row, setup.width);
    const Input dx = new_input(trial, FORMAT_FP32, row->tokens, setup.width, FILL_PLAIN);
    const Input d_gain = new_floats(trial, 1, setup.width, FILL_PLAIN);
    const bool accumulate = row->scaled || row->strided;
    const NormBackward op = {
        .norm = setup.norm,
        .x = x.tensor,
        .product = dy.tensor,
        .dx = accumulate ? dx.tensor : new_output(trial, FORMAT_FP32, row->tokens, setup.width),
        .accumulate = accumulate,
        .d_gain = setup.norm.gain != NULL && !row->strided ? d_gain.tensor.data : NULL,
    };
    bind_rows(trial, row);
    trial->ops->norm_backward(trial->backend, &op);

    const int64_t group = op.norm.group;
    const Matrix y = matrix_zeros(trial, row->tokens, setup.width);
    const Matrix gradient = matrix_zeros(trial, row->tokens, setup.width);
    matrix_add(gradient, 1, dy.values);
    for (int64_t t = 0; t < row->tokens; t++) {
        apply_gain(&setup, at(gradient, t, 0));
        for (int64_t c = 0; c < setup.width; c += group) {
            const Approx inverse =
                normalize(row->narrow, at(x.values, t, c), group, op.norm.epsilon, at(y, t, c));
            normalize_backward(row->narrow, at(y, t, c), inverse, group, at(gradient, t, c));
        }
    }
    matrix_add(gradient, accumulate ? 1 : 0, dx.values);
    expect_tensor(trial, "dx", op.dx, gradient);
    if (row->narrow && !accumulate) {
        expect_narrow(trial, "narrow dx", op.dx);
    }
    if (op.d_gain != NULL) {
        expect_gain_gradient(trial, &op, d_gain.values, dy.values, y);
    }
}

typedef struct {
    HeadLayout layout;
    int64_t heads, width;
    bool has_norms;
    Matrix rope;
} HeadSetup;

// Heads of 128 are tried with every treatment, and heads of 64 without norms, as in llama.
static HeadSetup new_heads(Trial *trial, const RowTrial *given) {
    const int64_t many = (given->row->groups + 1) / 2;
    const HeadLayout wide = {
        128, .runs = {{many, true, true}, {1, false, true}, {2, true, false}, {1, false, false}}};
    const HeadLayout slim = {64, .runs = {{many + 1, false, true}, {1, false, false}}};
    HeadSetup setup = {.layout = given->variant == 0 ? wide : slim};
    HeadLayout *layout = &setup.layout;
    setup.has_norms = given->variant == 0;
    setup.heads = many + (given->variant == 0 ? 4 : 2);
    setup.width = setup.heads * layout->head_width;
    layout->length = given->row->tokens / 2 + 1;
    layout->narrow = given->row->narrow;

    const Input rope = new_floats(trial, layout->length, layout->head_width, FILL_PLAIN);
    const int64_t half = layout->head_width / 2;
    for (int64_t position = 0; position < layout->length; position++) {
        for (int64_t z = 0; z < half; z++) {
            const double angle = 2 * at(rope.values, position, z)->value;
            *at(rope.values, position, z) = exactly(cos(angle));
            *at(rope.values, position, z + half) = exactly(sin(angle));
        }
    }
    layout->rope = rope.tensor.data;
    setup.rope = write_tensor(trial, rope.tensor, rope.values);
    return setup;
}

static HeadRun run_of(const HeadLayout *layout, int64_t head) {
    const HeadRun *run = layout->runs;
    for (; head >= run->heads; run++) {
        head -= run->heads;
    }
    return *run;
}

// `direction` is 1, or -1 to turn back.
static void turn(const HeadSetup *setup, int64_t token, double direction, Approx *head) {
    const bool narrow = setup->layout.narrow;
    const int64_t half = setup->layout.head_width / 2;
    const Approx *angles = at(setup->rope, token % setup->layout.length, 0);
    for (int64_t z = 0; z < half; z++) {
        const Approx cosine = angles[z];
        const Approx sine = exactly(direction * angles[z + half].value);
        const Approx a = head[z];
        const Approx b = head[z + half];
        head[z] =
            approx_add(narrow, approx_mul(narrow, a, cosine), negated(approx_mul(narrow, b, sine)));
        head[z + half] =
            approx_add(narrow, approx_mul(narrow, a, sine), approx_mul(narrow, b, cosine));
    }
}

void try_heads_forward(Trial *trial, const void *parameters) {
    const RowCase *row = ((const RowTrial *)parameters)->row;
    const HeadSetup setup = new_heads(trial, parameters);
    const int64_t head_width = setup.layout.head_width;
    const Input product = new_product(trial, row, setup.width);
    const HeadsForward op = {
        .layout = setup.layout,
        .product = product.tensor,
        .out = new_output_over(trial, row, product.tensor, row->kept),
        .inverses = setup.has_norms ? new_vector(trial, row->tokens * setup.heads) : NULL,
    };
    bind_rows(trial, row);
    trial->ops->heads_forward(trial->backend, &op);

    const Matrix inverses = matrix_zeros(trial, row->tokens, setup.heads);
    for (int64_t t = 0; t < row->tokens; t++) {
        for (int64_t h = 0; h < setup.heads; h++) {
            const HeadRun run = run_of(&op.layout, h);
            Approx *head = at(product.values, t, h * head_width);
            *at(inverses, t, h) =
                run.norm ? normalize(row->narrow, head, head_width, GROUP_EPSILON, head)
                         : (Approx){0, INFINITY};
            if (run.rope) {
                turn(&setup, t, 1, head);
            }
        }
    }
    expect_tensor(trial, "out", op.out, product.values);
    if (setup.has_norms) {
        expect_floats(trial, "inverses", op.inverses, inverses);
    }
    if (row->narrow) {
        expect_narrow(trial, "narrow out", tensor_cols(op.out, 0, head_width));
    }
}

void try_heads_backward(Trial *trial, const void *parameters) {
    const RowCase *row = ((const RowTrial *)parameters)->row;
    const HeadSetup setup = new_heads(trial, parameters);
    const int64_t head_width = setup.layout.head_width;
    const Input out = new_input(trial, row->kept, row->tokens, setup.width, FILL_PLAIN);
    const Input inverses = new_floats(trial, row->tokens, setup.heads, FILL_POSITIVE);
    const Input gradient = new_input(trial, row->kept, row->tokens, setup.width, row->fill);
    const HeadsBackward op = {
        .layout = setup.layout,
        .out = out.tensor,
        .inverses = setup.has_norms ? inverses.tensor.data : NULL,
        .gradient = gradient.tensor,
    };
    bind_rows(trial, row);
    trial->ops->heads_backward(trial->backend, &op);

    for (int64_t t = 0; t < row->tokens; t++) {
        for (int64_t h = 0; h < setup.heads; h++) {
            const HeadRun run = run_of(&op.layout, h);
            Approx *y = at(out.values, t, h * head_width);
            Approx *dy = at(gradient.values, t, h * head_width);
            if (run.rope) {
                turn(&setup, t, -1, y);
                turn(&setup, t, -1, dy);
            }
            if (run.norm) {
                normalize_backward(row->narrow, y, *at(inverses.values, t, h), head_width, dy);
            }
        }
    }
    expect_tensor(trial, "gradient", op.gradient, gradient.values);
    if (row->narrow) {
        expect_narrow(trial, "narrow gradient", tensor_cols(op.gradient, 0, head_width));
    }
}
