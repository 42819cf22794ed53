"""Building a model, and running it in plain onnxruntime."""

import numpy as np
import onnxruntime

import oddconv
from oddconv.native.building import build
from oddconv.native.targets import target_named


def session_of(folder, threads=2):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    settings.register_custom_ops_library(str(folder / "liboddconv.so"))
    return onnxruntime.InferenceSession(str(folder / "model.onnx"), settings, ["CPUExecutionProvider"])


def build_into(folder, path, target=None):
    built = build(path, target_named(target))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(built.model)
    (folder / "liboddconv.so").write_bytes(built.library)
    return built


class Pair:
    """A model as `oddconv.load` runs it, and as built into a folder beside its file."""

    def __init__(self, path):
        self.folder = path.with_suffix(".built")
        self.nodes = build_into(self.folder, path).nodes
        self.loaded = oddconv.load(path)
        self.session = session_of(self.folder)

    def run(self, feeds):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feeds), strict=True))

    def assert_same_bits(self, feeds):
        """Both give the same outputs, which are returned."""
        found = self.run(feeds)
        expected = self.loaded.run(feeds)
        assert list(found) == list(expected)
        for name in expected:
            np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)
        return found
