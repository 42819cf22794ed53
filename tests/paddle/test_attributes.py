"""An attribute that we do not know is refused, whatever the op, unless it is known to have no effect."""

import json

import pytest

import oddconv
from oddconv.models.importers.paddle import legacy, messages, pir
from oddconv.models.importers.paddle.program import walk
from oddconv.models.importers.paddle.translate import translate
from oddconv.models.importers.paddle.weights import read_weights
from tests.paddle.test_cases import CASES, REFUSED, saved
from tests.paddle.test_exports import FIXTURES, unpacked


def program_in(folder):
    if (folder / "model.json").exists():
        return pir.read_program((folder / "model.json").read_bytes())
    return legacy.read_program((folder / "model.pdmodel").read_bytes())


def converted(program, folder):
    declared = {name: program.types[variable] for name, variable in program.parameters}
    return translate(program, read_weights(folder / "model.pdiparams", declared))


def test_every_op_in_the_fixtures_refuses_an_unknown_attribute(tmp_path):
    sources = [(unpacked, path.stem) for path in sorted(FIXTURES.glob("*.zip"))]
    sources += [(saved, name) for name in CASES if name[4:] not in REFUSED]
    tried = set()
    for number, (write, name) in enumerate(sources):
        (folder := tmp_path / str(number)).mkdir()
        program = program_in(write(name, folder))
        # After a refusal, ops that need that op's constant, list or sparse tensor are not reached; so take turns.
        waiting = {op.type: op for op in walk(program.ops) if op.type not in tried}
        tried.update(waiting)
        while waiting:
            for kind, op in waiting.items():
                op.attrs[f"novel {kind}"] = 0
            with pytest.raises(ValueError, match="novel") as refusal:
                converted(program, folder)
            refused = [kind for kind in waiting if f"novel {kind}=0 is not supported" in str(refusal.value)]
            assert refused, list(waiting)
            for kind in refused:
                del waiting.pop(kind).attrs[f"novel {kind}"]
    assert len(tried) > 400


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("use_onednn", True, True),
        ("fuse_activation", "", True),
        ("fuse_activation", "relu", False),
        ("Scale_weights", [1.0], True),
        ("Scale_out", 0.5, False),
        ("mkldnn_data_type", "int8", False),
        ("force_fp32_output", True, False),
        *((name, 0, False) for name in ("op_mode", "fuse_novel", "cudnn_flip", "Scale_novel")),
    ],
)
def test_hints_are_known_by_their_whole_name_and_value(name, value, accepted, tmp_path):
    program = program_in(unpacked("text_legacy", tmp_path))
    plain = len(converted(program, tmp_path).graph)
    next(op for op in program.ops if op.type == "conv2d").attrs[name] = value
    if accepted:
        assert len(converted(program, tmp_path).graph) == plain
    else:
        with pytest.raises(ValueError, match=f"conv2d: {name}=.* is not supported"):
            converted(program, tmp_path)


@pytest.mark.parametrize("kind", ["1.data", "1.fetch", "1.if", "1.while", "2.yield"])
def test_pirs_structural_ops(kind, tmp_path):
    def marked(entry):
        if entry.get("#") == kind:
            entry["A"].append({"N": "novel", "AT": {"#": "0.a_i32", "D": 0}})
        return entry

    path = unpacked("control_pir", tmp_path) / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text(), object_hook=marked)))
    with pytest.raises(ValueError, match=f"novel=0 of {kind[2:]} is not supported"):
        oddconv.load(path)


@pytest.mark.parametrize("kind", ["feed", "fetch"])
def test_legacy_inputs_and_outputs(kind, tmp_path):
    path = unpacked("text_legacy", tmp_path) / "model.pdmodel"
    message = messages.parse("Program", path.read_bytes())
    next(op for op in message.blocks[0].ops if op.type == kind.encode()).attrs.add(name=b"novel", kind=0, int=0)
    path.write_bytes(message.SerializeToString())
    with pytest.raises(ValueError, match=f"novel=0 of {kind} is not supported"):
        oddconv.load(path)
