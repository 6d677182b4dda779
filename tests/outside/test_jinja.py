"""Each part of the template language that we have, against Jinja as transformers sets it up."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

MESSAGES = [{"role": "user", "content": "Hi"}]
DATA = {
    "s": " Héllo, wor-ld's\u3000\n",
    "d": {"b": 1, "A": [1.0, None, True], "items": {}, "q": 'it\'s "x"\t\x7f\u200b🙂'},
    "rows": [{"k": "b", "n": 2}, {"k": "C", "n": 1}, {"k": "a", "n": 2}, {"n": 0}],
}
EXPRESSIONS = r"""
1 + 2 * 3 ** 2, -7 // 2, -7 % 3, 7 / 2, 2 ** -1, 1_000, -2 | string, true + 1, 2 * 'ab', [1] * 2
0.1 + 0.2, 1e16, 1e15, 1.5e-5, 0.0001, 123456.789, 1e100, 0.0, 5e-300, 100.0
1 < 2 < 2, 1 == 1.0, 'a' <= 'b', [1, 2] < [1, 3], (1,) == [1], x == y, none != x, d == d.copy()
'a' if x else 'b', 0 or '', 1 and [], not 1 == 2, 'l' in s, 'b' not in d, 1 in x, 1 ~ 2 * 3
'a' "b" ~ '\x41\u00e9\101\\\\\'\n', {'a': {'b': ()}}, (1,), [1, 2,], "}}"
s[1], s[-2], s[2:5], s[::-2], s[-99:99], s[5:2], s | length, rows[1:][::2], rows[-1:0:-1], rows.0.k
s[99] is defined, d.z is defined, d.items is mapping, d['items']
d['keys'] is defined, none.a is defined
s.strip(), s.lstrip(' H'), s.rstrip('\n\u3000s'), s | trim, x | trim, none | trim, 5 | trim
s.upper(), s | lower, s.title(), s | title, s | trim | capitalize
s.split(), s.split('l'), s.split('l', 1), s.split(none, 1)
s.rsplit('l', 1), s.rsplit(none, 1), ''.split(',')
'a\r\nb\n\nc\x0b'.splitlines(), s.find('o'), s.find('z')
s.count('l'), s.index('l'), '-'.join(['a', 'b'])
s.startswith(('x', ' H')), s.endswith(''), s.removeprefix(' H')
s.removesuffix('z'), s.replace('l', 'L', 2)
d, d | string, d | tojson, d | tojson(ensure_ascii=true), d | tojson(indent=2), {1: 2} | tojson
d | tojson(separators=(',', ':'), sort_keys=true)
[[], {}, [[1]]] | tojson(indent='\t'), d | tojson(indent=0)
d | dictsort, d | dictsort(true, reverse=true), d | items | list
d.keys() | list, d.values() | first, d | list
d.get('b'), d.get('z'), d.get('z', 3), dict(d, b=2)
dict([('a', 1)], **{'c': 2}), range(*[1, 7, 2]) | list
rows | sort(attribute='n'), rows | sort(true, attribute='n'), rows[:3] | map(attribute='k') | sort
rows | selectattr('k') | list, rows | rejectattr('n', 'gt', 1) | list, none | selectattr('a') | list
rows | map(attribute='k', default='-') | map('upper') | join(','), rows | join('+', attribute='n')
[0, 1, 2, 3] | select | list, range(5) | reject('odd') | list, ['a', 'b'] | select('in', 'a') | list
['a', 'A', 'b'] | unique | list, [3, 1, 2] | max, ['b', 'A'] | min
rows | sum('n'), [1, 2] | reverse | list
x | default('d'), '' | d('e', true), none | default(1), x | length
x | list, [] | first is defined, 'ab' | last
'12' | int, 'z' | int(7), 2.9 | int, '2.5' | int, '1e3' | float, none | float, 3 | float, true | int
'<' + ('<' | safe), '<' ~ ('<' | safe), '<&"' | e | string + '>' | string, 1
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ')
x is sequence, s is iterable, d is sequence, true is number
true is integer, 1 is float, none is none
1 is true, 0 is not false, x is sameas false, 6 is divisibleby 3, 1 is in [1], 1 is ne(2), 1 is even
'y' if [] | select else 'n', 'y' if {}.items() else 'n', 'y' if range(0) else 'n'
""".strip().splitlines()
STATEMENTS = [
    "{% for k, (a, b) in [(1, 'xy')] %}{{ k, a, b }}{% endfor %}{% set p, q = 1, 2 %}{{ q }}",
    "{% for r in rows if r.n %}{{ loop.index, loop.revindex0, loop.last, loop.length }}"
    "{{ loop.previtem }}{{ loop.nextitem }}{% else %}none{% endfor %}",
    "{% for r in x %}{% else %}none{% endfor %}{% for c in 'é🙂' %}{{ c }},{% endfor %}",
    "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}"
    "{% for j in 'ab' %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for i in [1] %}{% continue %}{% else %}else{% endfor %}",
    "{% set a = 1 %}{% for i in 'ab' %}{{ a }}{% set a = 2 %}{{ a }}{% endfor %}{{ a }}{{ i }}",
    "{% macro f(n, m=n + 1) %}{{ late }}{{ i }}{{ m }}{{ f(n - 1) if n }}{% endmacro %}"
    "{% set late = 'L' %}{% for i in 'a' %}{{ f(2) | lower }}{% endfor %}",
    "{% set b | upper | trim %} x{% set c = 1 %} {% endset %}{{ b }}{{ c }}"
    "{% filter replace('a', 'b') %}aa{% endfilter %}",
    "{% set g = [1, 2] | select %}{{ g | list }}{{ g | list }}",
]
SPACES = ["", " \t", "\n", " \n  ", "a \r\n\r"]
TAGS = ["{%? set a = 1 !%}", "{#? c !#}", "{{? 1 !}}"]


def white_space_cases():
    for tag, left, right in itertools.product(TAGS, ["", "-", "+"], ["", "-", "+"]):
        if "{{" not in tag or right != "+":
            spelt = tag.replace("?", left).replace("!", right)
            pairs = itertools.product(SPACES, repeat=2)
            yield spelt.join(["  ", *(f"{a}{spelt}{b}" for a, b in pairs), "end\n\n"])


@pytest.mark.quick
def test_templates_render_as_in_jinja(octet):
    octet.run("vocab", __file__, "--size=257", "--out=tokenizer.json")
    Path("chat.jsonl").write_text(json.dumps({"messages": MESSAGES, "chat_template_kwargs": DATA}))
    printed = ["{% for v in [" + line + "] %}{{ v }};{% endfor %}" for line in EXPRESSIONS]
    ours, theirs = {}, {}
    for template in [*printed, *STATEMENTS, *white_space_cases()]:
        Path("chat_template.jinja").write_text(template, newline="")
        command = octet.command("tokenize", "chat.jsonl", "--tokenizer=.", "--json")
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        ours[template] = done.stdout and bytes(json.loads(done.stdout)["ids"]).decode()
        ours[template] = ours[template] or done.stderr
        theirs[template] = render_jinja_template([MESSAGES], chat_template=template, **DATA)[0][0]
    assert ours == theirs
