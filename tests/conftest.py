import importlib.util
import os


def _has_gpu():
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or a newer onnxruntime records each session and error, to report them

# Triton reads this when it is first imported, which any test may cause.
if not _has_gpu() and "ODDCONV_TEST_CARD" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"
