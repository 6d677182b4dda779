// tests/outside/test_jinja.py compares the language with Jinja's own.
#include "base/size.h"
#include "jinja/jinja.h"
#include "support/harness.h"

#include <stdlib.h>

static Status render(const char *source, JinjaOutput *output) {
    const struct tm day = {.tm_year = 124, .tm_mon = 6, .tm_mday = 26};
    json_t *variables =
        json_loads("{\"m\": [{\"role\": \"a\", \"n\": 2.0}, {\"role\": \"é\"}]}", 0, NULL);
    Jinja *template;
    *output = (JinjaOutput){0};
    Status status = jinja_parse(source, &template);
    if (status == STATUS_OK) {
        status = jinja_render(template, variables, &day, output);
    }
    jinja_destroy(template);
    json_decref(variables);
    return status;
}

static const char *const RENDERINGS[][2] = {
    {"a\n  {% if m %}\n b {{- 1 + 2 * 3 }}\r\n  {% endif %}\n", "a\n b7\n"},
    {"{% for x in m[::-1] %}{{ loop.index }}{{ x.role | upper }}{{ x.n }}{% endfor %}", "1É2A2.0"},
    {"{% set n = 0 %}{% for x in m %}{% set n = n + 1 %}{% endfor %}{{ n }}", "0"},
    {"{% set s = namespace(n=0) %}{% for x in m %}{% set s.n = s.n + 1 %}{% endfor %}{{ s.n }}",
     "2"},
    {"{{ m | tojson }} {{ m[1] }}",
     "[{\"role\": \"a\", \"n\": 2.0}, {\"role\": \"é\"}] {'role': 'é'}"},
    {"{% macro f(a, b='!') %}{{ a ~ b }}{% endmacro %}{{ f(none) }}{{ f(1, b=true) }}",
     "None!1True"},
    {"{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"},
};

START_TEST(it_renders) {
    JinjaOutput output;
    ASSERT_OK(render(RENDERINGS[_i][0], &output));
    ck_assert_str_eq(output.text, RENDERINGS[_i][1]);
    jinja_output_free(&output);
}
END_TEST

static const char *const REFUSALS[][2] = {
    {"\n{% include 'x' %}", "line 2: the tag \"include\" is not supported"},
    {"{% import 'x' as y %}", "\"import\" is not supported"},
    {"{{ m | wordwrap }}", "the filter \"wordwrap\" is not supported"},
    {"{{ m is escaped }}", "the test \"escaped\" is not supported"},
    {"{{ 'a'.zfill(3) }}", "the function \"zfill\" is not supported"},
    {"{{ m | tojson(colour=1) }}", "\"tojson\" has an argument that is not supported"},
    {"{{ '%s' % 1 }}", "formatting a string with %"},
    {"{{ m.append(1) }}", "\"append\" is undefined"},
    {"{{ raise_exception('no ' ~ 1) }}", "it says: no 1"},
    {"{% if m %}", "endif is expected"},
    {"{{ 'a }}", "a string is not closed"},
    {"{{ 2 ** 64 }}", "over 64 bits"},
    {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels of nesting"},
    {"{% set s = namespace(l=[]) %}{% for i in range(999) %}{% set s.l = [s.l] %}{% endfor %}"
     "{{ s.l }}",
     "levels of nesting"},
    {"{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "steps"},
    {"{% set s = 'x' * 9999 %}{% for i in range(9999) %}{{ s }}{% endfor %}", "MiB of text"},
    {"{% set s = 'x' * 9999 %}{% for i in range(99999) %}{% set t = s + s %}{% endfor %}",
     "MiB of memory"},
};

START_TEST(it_refuses_by_name) {
    JinjaOutput output;
    ASSERT_ERROR(render(REFUSALS[_i][0], &output), STATUS_BAD_INPUT, REFUSALS[_i][1]);
    jinja_output_free(&output);
}
END_TEST

START_TEST(deep_brackets_do_not_overflow_the_stack) {
    static char source[100000] = "{{ ";
    memset(source + 3, '(', 40000);
    memset(source + 40003, ')', 40000);
    memcpy(source + 80003, " }}", 4);
    JinjaOutput output;
    ASSERT_ERROR(render(source, &output), STATUS_BAD_INPUT, "levels of nesting");
}
END_TEST

START_TEST(generation_blocks_are_located) {
    JinjaOutput output;
    ASSERT_OK(render(
        "{% for x in m %}<{% generation %}{{ x.role }}{% endgeneration %}>{% endfor %}", &output));
    ck_assert_int_eq(output.generation_count, 2);
    ck_assert(output.generations[1].start == 4 && output.generations[1].end == 6);
    jinja_output_free(&output);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, it_renders, 0, COUNT_OF(RENDERINGS));
    tcase_add_loop_test(tests, it_refuses_by_name, 0, COUNT_OF(REFUSALS));
    tcase_add_test(tests, deep_brackets_do_not_overflow_the_stack);
    tcase_add_test(tests, generation_blocks_are_located);
}
