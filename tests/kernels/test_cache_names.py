"""A kernel's name changes with whatever is compiled into it, and not with other operators' sources."""

import dis
import importlib
import inspect
import numbers
import pkgutil
import shutil
import typing
from pathlib import Path

import pytest

from oddconv.kernels import cpu
from oddconv.kernels.cpu.compiler import cache, jit, tasks
from oddconv.kernels.cpu.compiler.native import Variant
from oddconv.kernels.cpu.deform import backward_task
from oddconv.kernels.cpu.transposed import planar
from oddconv.ops import images

MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}.")]


def forget():
    for remembering in (cache._texts, cache._imports, cache._digest):
        remembering.cache_clear()


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy to edit."""
    copy = shutil.copytree(cache.SOURCES, tmp_path / "cpu", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "SOURCES", copy)
    yield copy
    forget()


def name_of(module):
    forget()
    return cache.name("kernel", (), Path(__file__), [module])


def renaming_edits(sources, module):
    """The files in which an edit renames a kernel of this module."""
    renaming, before = set(), name_of(module)
    for path in sources.rglob("*.py"):
        path.write_bytes(path.read_bytes() + b"#")
        if (after := name_of(module)) != before:
            renaming.add(path.relative_to(sources).as_posix())
        before = after
    return renaming


def test_an_edit_renames_the_kernels_that_it_can_change(sources):
    renaming = renaming_edits(sources, backward_task.__name__)
    assert {"deform/backward_task.py", "deform/sampling.py", "simd/vector.py", "compiler/tasks.py"} <= renaming
    assert [path for path in renaming if path.startswith(("sparse_conv", "transposed", "attention"))] == []


def test_a_number_from_outside_the_package_renames_a_kernel(sources, monkeypatch):
    before = name_of(backward_task.__name__)
    monkeypatch.setattr(images, "VAST", images.VAST + 1)
    assert name_of(backward_task.__name__) != before


def test_a_kernel_from_elsewhere_is_named_by_its_file_and_all_of_ours(tmp_path):
    source, names = tmp_path / "kernel.py", set()
    for text in ("one", "two", "one"):
        source.write_text(text)
        names.add(cache.name("kernel", (), source, ["kernel"]))
    assert len(names) == 2
    assert cache.covered(["kernel"]) == {cpu.__name__, *(module.__name__ for module in MODULES)}


def test_the_modules_of_a_tasks_records_are_in_its_name(monkeypatch):
    def stop(label, variant, source, modules):
        raise LookupError(*modules)

    monkeypatch.setattr(jit.cache, "name", stop)
    with pytest.raises(LookupError) as stopped:
        tasks.compiled(tasks.Entry(backward_task.backward, Variant("float32", 4), planar._Job, None, ()))
    assert stopped.value.args == (backward_task.__name__, planar.__name__)


def python_of(value):
    """The function that a routine or an intrinsic was made from. Anything else is returned as it is."""
    if not hasattr(value, "_defn"):
        return value
    enclosed = inspect.getclosurevars(value._defn).nonlocals
    return enclosed.get("function") or enclosed.get("define") or value._defn


def global_names(code):
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from global_names(inner)


def reached(value, seen):
    """Follow the objects as Numba does: a function's globals and closure, and a record's fields."""
    value = python_of(value)
    if id(value) in seen:
        return
    seen[id(value)] = value
    if not getattr(value, "__module__", "").startswith(cpu.__name__):
        return
    if inspect.isfunction(value):
        named = [value.__globals__[name] for name in global_names(value.__code__) if name in value.__globals__]
        for each in (*named, *(cell.cell_contents for cell in value.__closure__ or ())):
            reached(each, seen)
    for hint in getattr(value, "__annotations__", {}).values():
        if hasattr(hint, "_fields"):
            reached(hint, seen)


def has_task(code):
    """Whether this is `task(v, job, index)`, or a function that makes one."""
    return code.co_varnames[0:3:2] == ("v", "index") or any(map(has_task, filter(inspect.iscode, code.co_consts)))


def test_all_that_a_task_reaches_is_in_its_name():
    """The name is made from the text of import statements. This asks the objects themselves."""
    functions = {value for module in MODULES for value in vars(module).values() if inspect.isfunction(value)}
    every_task = [function for function in functions if has_task(function.__code__)]
    assert {backward_task.backward.__module__, planar.__name__} < {task.__module__ for task in every_task}
    for task in every_task:
        covered, seen = cache.covered([task.__module__]), {}
        reached(task, seen)
        for value in seen.values():
            if isinstance(value, numbers.Number) or typing.get_origin(value):
                continue
            if inspect.ismodule(value):
                home = value.__name__
            elif callable(value):
                home = value.__module__
            else:  # of values from outside the package, only numbers are in the name
                assert not any(value is each for each in imported_from_outside(covered)), (task, value)
                continue
            assert home in covered or not home.startswith("oddconv"), (task, value)


def imported_from_outside(modules):
    for module in modules:
        for origin, name in cache._imports(module):
            if not origin.startswith(cpu.__name__):
                yield getattr(importlib.import_module(origin), name, None)
