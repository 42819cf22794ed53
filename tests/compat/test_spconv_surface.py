"""Every module, class and attribute of the real spconv is served, or is on the list in docs/migrating.md."""

import ast
import fnmatch
import importlib
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch

import oddconv.compat
from tests.pytorch.nets import GRID, cloud

pytestmark = pytest.mark.filterwarnings("ignore:oddconv.compat.install")
MANUAL = Path(__file__).parents[2] / "docs" / "migrating.md"
# Private or inherited, yet used by clients.
ALSO = {"_features", "_timer", "_conv_forward", "_sparse_unique_name", "__add__", "__len__", "forward", "name"}


def documented_as_absent():
    section = MANUAL.read_text(encoding="utf-8").partition("### Absent from spconv")[2].partition("\n#")[0]
    return re.findall(r"`([\w.*]+)`", "".join(line for line in section.splitlines() if line.startswith("|")))


def defined_in(path):
    """The names that a source file defines, and for a package those that it takes from the rest of spconv."""
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        for statement in (node, *(node.body + node.orelse if isinstance(node, (ast.If, ast.Try)) else ())):
            match statement:
                case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                    yield name
                case ast.ImportFrom(module=source, level=level) if path.stem == "__init__":
                    if level or source.startswith("spconv"):
                        yield from (alias.asname or alias.name for alias in statement.names)


def instances():
    """One object of each class that has state, from whichever spconv is imported."""
    import spconv.pytorch as spconv
    from spconv import utils
    from spconv.pytorch.utils import PointToVoxel

    convolution = spconv.SparseConv3d(4, 4, 3, indice_key="key", record_voxel_count=True)
    x = convolution(spconv.SparseConvTensor(*cloud(), GRID, 2))
    return {
        "pytorch.SparseConvTensor": x,
        "pytorch.core.SparseConvTensor": x,
        "pytorch.core.IndiceData": x.indice_dict["key"],
        "pytorch.conv.SparseConv3d": convolution,
        "pytorch.pool.SparseMaxPool3d": spconv.SparseMaxPool3d(2),
        "pytorch.pool.SparseAvgPool3d": spconv.SparseAvgPool3d(2),
        "pytorch.pool.SparseGlobalAvgPool": spconv.SparseGlobalAvgPool(),
        "pytorch.modules.SparseSequential": spconv.SparseSequential(),
        "pytorch.utils.PointToVoxel": PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 4, 9, 2),
    } | {
        f"utils.Point2VoxelCPU{n}d": getattr(utils, f"Point2VoxelCPU{n}d")([1] * n, [0] * n + [4] * n, 4, 9, 2)
        for n in (1, 2, 3, 4)
    }


def members(value):
    inherited = set(dir(torch.nn.Module())) | set(dir(torch.autograd.Function))
    return [name for name in dir(value) if name in ALSO or not (name[0] == "_" or name in inherited)]


def surface(modules):
    """What the imported spconv has of these modules and names, by dotted path."""
    found = {}
    for module, names in modules.items():
        try:
            found[module] = importlib.import_module(module)
        except ImportError:
            continue
        found |= {f"{module}.{name}": vars(found[module])[name] for name in names if name in vars(found[module])}
    classes = {path: value for path, value in found.items() if inspect.isclass(value)}
    for path, value in (*classes.items(), *((f"spconv.{path}", x) for path, x in instances().items())):
        found |= {f"{path}.{name}": inspect.getattr_static(value, name, None) for name in members(value)}
    return found


def is_listed(path, pattern):
    """A pattern is the end of a path, or of one of its parents."""
    return fnmatch.fnmatchcase(f".{path}.", f"*.{pattern}.*")


@pytest.fixture(scope="module")
def surfaces():
    root = Path(pytest.importorskip("spconv").__file__).parent
    modules, listed = {}, documented_as_absent()
    for path in root.rglob("*.py"):
        name = ".".join(("spconv", *path.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")
        if not name.rpartition(".")[2].startswith("_"):
            modules[name] = [defined for defined in defined_in(path) if not defined.startswith("_")]
    # Some of those that we leave out compile C++ when imported.
    unread = {name for name in modules if any(is_listed(name, pattern) for pattern in listed)}
    theirs = surface({name: modules[name] for name in modules.keys() - unread}) | dict.fromkeys(unread)
    oddconv.compat.install()
    try:
        return theirs, surface(modules)
    finally:
        oddconv.compat.uninstall()


def test_each_name_is_served_or_listed(surfaces):
    theirs, ours = surfaces
    absent, listed = theirs.keys() - ours.keys(), documented_as_absent()
    assert "spconv.pytorch.core.SparseConvTensor.int8_scale" in theirs
    assert sorted(path for path in absent if not any(is_listed(path, pattern) for pattern in listed)) == []
    assert [pattern for pattern in listed if not any(is_listed(path, pattern) for path in absent)] == []


def test_constants_have_spconvs_values(surfaces):
    theirs, ours = surfaces
    constants = [path for path in theirs.keys() & ours.keys() if path.startswith("spconv.constants.")]
    assert {path: ours[path] for path in constants} == {path: theirs[path] for path in constants}


def test_arguments_have_spconvs_names_and_order(surfaces):
    def arguments(value):
        listed = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.values()
        return [p.name for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD]

    theirs, ours = surfaces
    different = {}
    for path in theirs.keys() & ours.keys() - {"spconv.pytorch.core.SpConvTensorMeta"}:  # Python calls that one
        if inspect.isfunction(getattr(theirs[path], "__init__", None)) or inspect.isfunction(theirs[path]):
            expected = arguments(theirs[path])
            if (found := arguments(ours[path]))[: len(expected)] != expected:
                different[path] = found, expected
    assert different == {}
