"""From Python to machine code. All use of Numba's and LLVM's private parts is here."""

import llvmlite
import numba

NUMBA_REQUIREMENT = "numba>=0.61,<0.69"  # as in pyproject.toml


def which_numba() -> str:
    """The end of an error message, for a failure that a change in those private parts would explain."""
    return (
        f"oddconv needs {NUMBA_REQUIREMENT} and its llvmlite, and found Numba {numba.__version__} with llvmlite "
        f"{llvmlite.__version__}; pip install '{NUMBA_REQUIREMENT}'"
    )


try:
    from oddconv.kernels.cpu.compiler import native, target  # noqa: F401
except (ImportError, AttributeError, TypeError) as error:
    raise ImportError(f"the CPU compiler cannot start ({error}). {which_numba()}") from error
