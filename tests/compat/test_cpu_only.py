"""`python -m oddconv.compat --cpu`, in a new process."""

import subprocess
import sys

import pytest

CLIENT = """
import io, multiprocessing, sys, typing
from unittest import mock

assert "torch" not in sys.modules  # so that the script can still set its environment first
import torch


def hard_coded():
    x = torch.ones(2, requires_grad=True)
    made = [
        x.cuda(non_blocking=True), x.cuda(0), x.to("cuda"), x.to(0), x.to(device=torch.device("cuda", 1)),
        x.new_zeros(2, device="cuda"), x.type(torch.cuda.FloatTensor), torch.cuda.FloatTensor(2),
        torch.zeros(2, device="cuda:0"), torch.tensor([1.0], device=torch.cuda.current_device()),
        torch.nn.Linear(1, 1).cuda().weight, torch.nn.Linear(1, 1, device="cuda").to("cuda").weight,
    ]
    assert {(y.device.type, y.dtype) for y in made} == {("cpu", torch.float32)}
    assert made[0] is x and x.to("cuda", torch.float64).dtype == torch.float64
    assert torch.cuda.IntTensor(2, 3).dtype == torch.int32
    assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.IntTensor)
    assert isinstance(x > 0, typing.Union[torch.BoolTensor, torch.cuda.BoolTensor].__args__)  # as mmengine asks
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    assert torch.cuda.current_device() == x.get_device() and not torch.cuda.is_available()
    torch.cuda.set_device(0)
    torch.cuda.synchronize()
    labels = torch.tensor([0, 2, 2, -1, 3])
    for counts in torch.histc(labels, bins=3, min=0, max=2), labels.histc(3, 0, 2):
        assert (counts.tolist(), counts.dtype) == ([1, 0, 2], torch.int64)
    assert torch.histc(labels.float(), 3, 0, 2).dtype == torch.float32
    return "ok"


def scripted(n: int):
    return torch.zeros(n) + torch.tensor([1.0]).to(torch.float64)


if __name__ == "__main__":
    print(sys.argv[1:], hard_coded())
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(1) as child:
            print(method, child.apply(hard_coded))

    saved = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save(torch.ones(2), saved)
    assert b"cuda:0" in saved.getvalue()
    assert torch.load(io.BytesIO(saved.getvalue())).tolist() == [1, 1]

    # What knows PyTorch's functions by their identity goes on working.
    assert torch.jit.script(scripted)(2).tolist() == [1, 1]
    assert torch.compile(scripted, backend="eager", fullgraph=True)(2).tolist() == [1, 1]
    assert torch.nn.LazyLinear(2).to("cuda")(torch.ones(3)).shape == (2,)
    with torch.device("meta"):
        assert torch.zeros(1).is_meta and torch.zeros(1, device="cpu").to("meta").is_meta
"""

UNTOUCHED = """
import os, torch, spconv.pytorch

assert "cuda" not in vars(torch.Tensor) and torch.histc is torch._C._VariableFunctions.histc
assert torch.cuda.FloatTensor.is_cuda and torch.cuda.current_device.__module__ == "torch.cuda"
assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
"""


def run(tmp_path, text, *arguments):
    (tmp_path / "client.py").write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "oddconv.compat", *arguments], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_hard_coded_calls_stay_on_the_cpu_in_workers_too(tmp_path):
    printed = run(tmp_path, CLIENT, "--local-rank=0", "--cpu", "client.py", "--flag")
    assert printed == "['--local-rank=0', '--flag'] ok\nfork ok\nspawn ok\n"


def test_without_the_flag_nothing_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    run(tmp_path, UNTOUCHED, "client.py", "--cpu")  # which is the script's own option here
