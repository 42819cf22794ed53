import importlib.util
import os


def _has_gpu():
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


# Triton reads this when it is first imported, which any test may cause.
if not _has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"
