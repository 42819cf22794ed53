"""The `>>>` examples in the package's docstrings print what they show, and every public name has one."""

import doctest
import importlib
import inspect
from pathlib import Path

import pytest

import oddconv

PACKAGE = Path(oddconv.__file__).parent
PUBLIC_MODULES = ["oddconv", "oddconv.sparse", "oddconv.boxes", "oddconv.io", "oddconv.torch", "oddconv.torch.boxes"]
PUBLIC_MODULES += ["oddconv.points", "oddconv.torch.points"]


def modules_with_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            yield ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def skip_if_an_extra_is_absent(error):
    if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] != "oddconv":
        pytest.skip(f"needs {error.name}")


def imported(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        skip_if_an_extra_is_absent(error)
        raise


class Runner(doctest.DocTestRunner):
    def report_unexpected_exception(self, out, test, example, exc_info):
        skip_if_an_extra_is_absent(exc_info[1])
        super().report_unexpected_exception(out, test, example, exc_info)


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_examples_print_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = Runner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for docstring in doctest.DocTestFinder().find(imported(name)):
        runner.run(docstring, out=report.append)
    assert runner.tries, "doctest found none of this module's examples"
    assert not runner.failures, "".join(report)


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_every_public_function_and_class_has_an_example(name):
    module = imported(name)
    try:
        members = {member: getattr(module, member) for member in module.__all__}
    except ModuleNotFoundError as error:
        skip_if_an_extra_is_absent(error)
        raise
    docstrings = {member: value.__doc__ or "" for member, value in members.items() if not inspect.ismodule(value)}
    assert docstrings
    assert [member for member, docstring in docstrings.items() if ">>> " not in docstring] == []
