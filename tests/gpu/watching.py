"""Watch the kernels' own code as Triton's interpreter runs it."""

import ast
import builtins
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from oddconv.kernels import gpu


class Place(NamedTuple):
    function: str  # after its folder, as in `deform._forward`
    text: str


class Watcher:
    """From now on, notes how each condition and comparison comes out, and how often each `for` loop goes round."""

    def __init__(self, monkeypatch):
        self.outcomes = defaultdict(set)
        self.most_turns = defaultdict(int)
        define = interpreter.FunctionRewriter._compile_and_exec

        def define_watched(rewriter, tree):
            if rewriter.fn.__module__.startswith(gpu.__name__):
                name = f"{Path(rewriter.filename).parent.name}.{rewriter.fn.__name__}"
                tree = ast.fix_missing_locations(_Watched(name).visit(tree))
            return define(rewriter, tree)

        monkeypatch.setattr(interpreter.FunctionRewriter, "_compile_and_exec", define_watched)
        monkeypatch.setattr(interpreter.InterpretedFunction, "rewritten_fn", {})
        monkeypatch.setattr(builtins, "_watcher", self, raising=False)

    def condition(self, function, text, value):
        lanes = value.handle.data if isinstance(value, tl.tensor) else bool(value)
        seen = self.outcomes[Place(function, text)]
        if len(seen) < 2:
            seen.update(np.ravel(lanes).astype(bool).tolist())
        return value

    def loop(self, function, text, values):
        place = Place(function, text)
        for turns, value in enumerate(values, 1):
            self.most_turns[place] = max(self.most_turns[place], turns)
            yield value


class _Watched(ast.NodeTransformer):
    """Passes each condition, comparison and loop's range through the watcher."""

    def __init__(self, function):
        self.function = function

    def _through(self, method, node):
        labels = [ast.Constant(self.function), ast.Constant(ast.unparse(node))]
        watcher = ast.Attribute(ast.Name("_watcher", ast.Load()), method, ast.Load())
        return ast.Call(watcher, [*labels, self.generic_visit(node)], [])

    def visit(self, node):
        if isinstance(node, ast.Compare):
            return self._through("condition", node)
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            test, node.test = node.test, ast.Constant(None)
            self.generic_visit(node).test = self._through("condition", test)
        elif isinstance(node, ast.For):
            self.generic_visit(node).iter = self._through("loop", node.iter)
        else:
            self.generic_visit(node)
        return node
