"""`doctor` says how many threads tensors get, and warns where the container cannot run them all."""

import pytest

from oddconv.base import cgroups
from oddconv.cli import doctor
from oddconv.dispatch import options

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("quotas", "warns"), [([], False), ([8], False), ([16, 3], True)])
def test_doctor_warns_when_pytorch_exceeds_the_quota(quotas, warns, command, monkeypatch, request):
    monkeypatch.delenv("ODDCONV_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(cgroups, "processor_limits", lambda: quotas)
    monkeypatch.setattr(doctor, "tuned_kernels", lambda device: [])
    options.container_quota.cache_clear()
    request.addfinalizer(options.container_quota.cache_clear)
    printed = command("doctor")
    assert "8 for tensors" in printed
    assert ("warning" in printed) == ("set OMP_NUM_THREADS=3" in printed) == warns
