"""An edited transform gets another digest, and an unedited one keeps its own."""

import json
import subprocess
import sys

import pytest

from shardloader.conversion.plan.hashes import transform_digest
from tests.conversion.trees import environment


def on_class(members, value, head="class T:", made="T()"):
    body = members.replace("\n", "\n    ")
    return f"{head}\n    {body}\n    def __call__(self, s): return s + {value}\nf = {made}"


# Each defines the transform `f`. VALUE is what gets edited.
TRANSFORMS = {
    "number": on_class("a = VALUE\nb = None\nlog = logging.getLogger('x')", "self.a"),
    "array": on_class("a = np.array([VALUE])", "self.a"),
    "private tuple": on_class("_A = (VALUE,)", "self._A[0]"),
    "private dict": on_class("_A = {'a': [VALUE]}", "self._A['a'][0]"),
    "private class": on_class("class _A: a = VALUE", "self._A.a"),
    "set": on_class("a = {'x', 'y', VALUE}", "(1 in self.a)"),
    "set of functions": "g = {lambda: VALUE}\ndef f(s): return [one() for one in g]",
    "object": on_class("a = types.SimpleNamespace(b=VALUE)", "self.a.b"),
    "proxy": on_class("a = types.MappingProxyType({0: VALUE})", "self.a[0]"),
    "cache": on_class("_cache = {}", "self._cache.setdefault(0, VALUE)"),
    "cached method": on_class("@functools.cache\ndef a(self): return VALUE", "self.a()"),
    "cached property": on_class("@functools.cached_property\ndef a(self): return VALUE", "self.a"),
    "set property": on_class("@functools.cached_property\ndef a(self): return 0", "self.a")
    + "\nf.a = VALUE",
    "partial": on_class("a = functools.partial(pow, VALUE)", "T.a(2)"),
    "partialmethod": "class T: __call__ = functools.partialmethod(lambda _, a, s: a, VALUE)\nf=T()",
    "slots": on_class("__slots__ = ('a',)\ndef __init__(self): self.a = VALUE", "self.a"),
    "dataclass": on_class("a: int = 0", "self.a", "@dataclasses.dataclass\nclass T:", "T(VALUE)"),
    "named tuple": on_class("a: int = 0", "self.a", "class T(typing.NamedTuple):", "T(VALUE)"),
    "abstract": on_class("a = VALUE", "self.a", "class T(abc.ABC):"),
    "metaclass": "class M(type): a = VALUE\n" + on_class("pass", "T.a", "class T(metaclass=M):"),
    "enum": "class E(enum.Enum): A = VALUE\ndef f(s): return E.A.value",
    "int enum": "class E(enum.IntEnum): A = VALUE\ndef f(s): return E.A",
    "flag": "class E(enum.Flag): A = VALUE; B = 4\ndef f(s): return E.A | E.B",
    "cached function": "@functools.cache\ndef a(): return VALUE\ndef f(s): return a()",
    "wraps": "@functools.wraps(json.dumps)\ndef f(s): return VALUE",
    "attribute": "def f(s): return f.a\nf.a = VALUE",
    "module's array": "helper.A = np.array([VALUE])\ndef f(s): return helper.A",
    "module's private": "helper._B = (VALUE,)\ndef f(s): return helper._B",
    "module's number": "helper.C = VALUE\ndef f(s): return helper.C",
    "module in memory": "m = types.ModuleType('m'); m.a = VALUE\ndef f(s): return m.a",
    "tensor": on_class("a = torch.tensor([VALUE], dtype=torch.bfloat16)", "self.a"),
    "torch module": "m = torch.nn.PReLU(init=VALUE)\ndef f(s): return m(torch.tensor([s]))",
}
SCRIPT = """
import abc, dataclasses, enum, functools, json, logging, sys, types, typing
import numpy as np, torch, helper
from shardloader.conversion.plan.hashes import transform_digest

digests = {}
for title, code in json.load(sys.stdin).items():
    digests[title] = []
    for value in "12":
        exec(code.replace("VALUE", value))
        digests[title].append(transform_digest(f))
        f(1.0)
        digests[title].append(transform_digest(f))
print(json.dumps(digests))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "helper.py").write_text(
        "import threading\nfrom numpy import add\nL = threading.Lock()"
    )
    (folder / "script.py").write_text(SCRIPT)

    def run(seed):
        command, env = [sys.executable, "script.py"], environment() | {"PYTHONHASHSEED": seed}
        codes = json.dumps(TRANSFORMS).encode()
        return json.loads(subprocess.check_output(command, input=codes, cwd=folder, env=env))

    return run("1"), run("2")


@pytest.mark.parametrize("title", TRANSFORMS)
def test_only_an_edit_changes_the_digest(runs, title):
    first, first_after_a_call, edited, edited_after_a_call = runs[0][title]
    assert None is not first != edited is not None
    assert (first, edited) == (first_after_a_call, edited_after_a_call)
    assert runs[0][title] == runs[1][title]


def test_what_cannot_be_analysed_has_no_digest():
    class Stream:
        source = (letter for letter in "abc")

    assert transform_digest(Stream()) is None
    assert transform_digest(lambda sample: globals()["SCALE"] * sample) is None
