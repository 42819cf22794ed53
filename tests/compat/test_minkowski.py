"""`MinkowskiEngine` and its submodules under `install()`."""

import importlib
import sys

import pytest

import oddconv.compat
from oddconv.compat.libraries import minkowski_engine
from oddconv.torch import minkowski


def test_the_imports_of_clients(installed):
    import MinkowskiEngine as ME
    import MinkowskiEngine.MinkowskiFunctional as MEF
    import MinkowskiEngine.MinkowskiOps as me
    from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
    from MinkowskiEngine.modules.resnet_block import BasicBlock
    from MinkowskiEngine.sparse_matrix_functions import MinkowskiSPMMFunction
    from MinkowskiEngineBackend._C import ConvolutionMode, quantize_label_np, quantize_np
    from MinkowskiOps import to_sparse

    assert ME.__version__ == "0.5.4"
    assert (me.cat, me.SparseTensor, to_sparse) == (minkowski.cat, minkowski.SparseTensor, minkowski.to_sparse)
    assert (MinkowskiAvgPooling, ConvolutionMode) == (minkowski.MinkowskiAvgPooling, minkowski.ConvolutionMode)
    assert (MEF.relu, BasicBlock) == (ME.MinkowskiFunctional.relu, ME.modules.resnet_block.BasicBlock)
    assert (quantize_np, quantize_label_np) == (ME.utils.quantization.quantize, ME.utils.quantization.quantize_label)
    assert MinkowskiSPMMFunction is ME.MinkowskiSPMMFunction
    assert ME.utils.sparse_quantize is ME.utils.quantization.sparse_quantize is minkowski.utils.sparse_quantize


def test_no_submodule_hides_the_class_of_its_name(installed):
    for name in minkowski_engine.MODULES:
        importlib.import_module(name)
    ME = sys.modules["MinkowskiEngine"]
    classes = {name: value for name, value in vars(minkowski).items() if isinstance(value, type)}
    assert {name: getattr(ME, name) for name in classes} == classes
    for name in classes.keys() & minkowski_engine.MODULES.keys():
        assert getattr(sys.modules[f"MinkowskiEngine.{name}"], name) is classes[name]


def test_uninstalling(installed):
    importlib.import_module("MinkowskiEngine")
    oddconv.compat.uninstall()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("MinkowskiEngine.utils")
