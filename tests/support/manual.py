"""The manual's code blocks, and the examples in the public docstrings."""

import contextlib
import doctest
import inspect
import io
import re
import warnings

from places import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def titled(text, title):
    return re.search(rf'^```python title="{title}"\n(.*?)^```', text, re.MULTILINE | re.DOTALL)[1]


def setup():
    """The names that an example starts with, as the API's page gives them."""
    names = {"__name__": "example"}
    exec(titled(page("api"), "Setup"), names)
    return names


def documented(module):
    """The names of a module that the API's page shows."""
    return re.findall(rf"^::: {re.escape(module)}\.(\w+)$", page("api"), re.MULTILINE)


def public(module):
    return [name for name in module.__all__ if callable(getattr(module, name))]


def assert_example_runs(thing, folder):
    parser, report = doctest.DocTestParser(), io.StringIO()
    test = parser.get_doctest(inspect.cleandoc(thing.__doc__), setup(), thing.__name__, None, 0)
    assert test.examples, f"{thing.__name__} has no example"
    with contextlib.chdir(folder), warnings.catch_warnings():
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        assert not runner.run(test, out=report.write).failed, report.getvalue()
