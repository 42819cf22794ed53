"""The signatures in docs/layers.md are those of the code, and no convolution or pooling layer is left out."""

import enum
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "layers.md"
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", PAGE.read_text(), re.MULTILINE | re.DOTALL))


def parameters(function):
    """As the manual writes them: with defaults, and without annotations."""
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature(plain))
    for default in (p.default for p in plain if isinstance(p.default, enum.Enum)):
        text = text.replace(repr(default), f"{type(default).__name__}.{default.name}")
    return text.replace("'", '"')


def documented(module):
    """Each name's parameters. Names that share them stand on the lines before, each with a comma."""
    entries = re.findall(r"^((?:[\w.]+,\s)*[\w.]+)(\(.*?\))$", SECTIONS[module], re.MULTILINE | re.DOTALL)
    return {name: " ".join(text.split()) for names, text in entries for name in re.split(r",\s", names)}


@pytest.mark.parametrize("module", ["oddconv.torch", "oddconv.torch.sparse", "oddconv.torch.minkowski"])
def test_signatures_are_the_codes(module):
    written = documented(module)
    assert written
    assert written == {name: parameters(pkgutil.resolve_name(f"{module}:{name}")) for name in written}


@pytest.mark.parametrize("module", ["oddconv.torch", "oddconv.torch.sparse", "oddconv.torch.minkowski"])
def test_every_layer_with_a_window_is_listed(module):
    members = inspect.getmembers(pkgutil.resolve_name(module), inspect.isclass)
    windowed = {name for name, kind in members if "kernel_size" in inspect.signature(kind.__init__).parameters}
    assert {re.sub("[124]d$", "3d", name) for name in windowed - documented(module).keys()} <= documented(module).keys()
