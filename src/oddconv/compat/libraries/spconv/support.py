"""The small helpers that layers copied from spconv's source import."""

import pickle
import sys

import torch

CPU_ONLY_BUILD = not torch.backends.cuda.is_built()
PYTORCH_VERSION = [int(part) for part in torch.__version__.partition("+")[0].split(".")[:3] if part.isdigit()]
TORCH_HAS_AMP = True


def is_amp_enabled() -> bool:
    return torch.is_autocast_enabled()


def spconv_save_debug_data(data: object) -> None:
    """Pickle what a layer failed on, if `constants.SPCONV_DEBUG_SAVE_PATH` says where."""
    if path := sys.modules["spconv.constants"].SPCONV_DEBUG_SAVE_PATH:
        with open(path, "wb") as file:
            pickle.dump(data, file)
