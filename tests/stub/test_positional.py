"""A launch by position skips `Configured.enqueue`, and must tell the driver the same."""

from unittest import mock

import torch

from oddconv.dispatch import registry
from oddconv.kernels.gpu.launching import Configured
from oddconv.kernels.gpu.positional import Positional
from oddconv.ops.indices import Indices
from oddconv.ops.table import Rulebook
from tests.gpu import cases

CPU = torch.device("cpu")
LAYER = cases.sparse_conv(cases.any_table(9, 9, 2, 0.7), 16, 16, extras=("bias", "residual"))


def shifted(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


def test_the_driver_gets_what_tritons_own_launch_gives_it(nvidia, monkeypatch):
    launch = Positional.__call__
    compared = set()

    def thrice(self, *arguments):
        registry.forget()
        launch(self, *arguments)
        launch(self, *arguments)
        with mock.patch.object(Configured, "enqueue", side_effect=AssertionError):
            launch(self, *arguments)
        own, _, by_position = nvidia.launches[-3:]
        assert by_position == own
        compared.add(self.configured.kernel.name)

    monkeypatch.setattr(Positional, "__call__", thrice)
    for case in (LAYER, LAYER.backward(), cases.CASES["rulebook-strided"], cases.CASES["rulebook-huge-grid"]):
        case.run("triton", CPU, "float16")
    assert len(compared) == 9


def code_of_each(card, call, changes):
    """What a warm layer launches when each of `changes` replaces some of its operands."""
    caller = cases.DeviceCaller(call.operator)
    holders = {"table": Rulebook, "coords": Indices, "targets": Indices}
    functions = []
    for change in [{}, {}, {}, *changes]:
        start = len(card.launches)
        operands = {name: holders[name](x) if name in holders else x for name, x in (call.operands | change).items()}
        call._replace(operands=operands).run("triton", lambda operator: caller)
        functions.append([launch.function for launch in card.launches[start:]])
    return functions[3:]


def test_another_alignment_or_dtype_gets_other_code(nvidia):
    call = LAYER.on(CPU, "float16")
    changes = [{name: shifted(call.operands[name])} for name in ("features", "residual", "table")]
    changes += [{name: call.operands[name].float()} for name in ("bias", "residual")]
    usual, *others, again = code_of_each(nvidia, call, [{}, *changes, *changes, {}])
    assert usual == again
    assert usual not in others


def test_targets_of_another_dtype_get_another_search(nvidia):
    call = cases.CASES["rulebook-onto"].on(CPU)
    usual, other, again = code_of_each(nvidia, call, [{}, {"targets": call.operands["targets"].long()}, {}])
    assert usual == again
    assert usual[-1] != other[-1]
