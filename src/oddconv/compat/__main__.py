"""`python -m oddconv.compat [--cpu] SCRIPT [ARGUMENT...]`: run a script after `install()`."""

import os
import runpy
import sys

from oddconv.compat import install
from oddconv.compat.cpu_only import keep_on_cpu

USAGE = "usage: python -m oddconv.compat [--cpu] (SCRIPT | -m MODULE) [ARGUMENT...]"
HELP = f"""{USAGE}

Runs a script with oddconv in place of spconv, MinkowskiEngine and the compiled ops of its detectors.

  --cpu  keep the script's hard-coded CUDA calls on the CPU, in its workers too"""


def _prepare(cpu: bool) -> None:
    if cpu:
        keep_on_cpu()
    install()


def main(arguments: list[str]) -> int:
    """Run the script or module that `arguments` name, with the rest as its own. Returns the exit status."""
    # torch.distributed.launch puts this option before everything else, but it is meant for the script.
    rank = [arguments.pop(0)] if arguments and arguments[0].startswith(("--local-rank=", "--local_rank=")) else []
    cpu = arguments[:1] == ["--cpu"]
    arguments = arguments[1:] if cpu else arguments
    match arguments:
        case ["-h" | "--help"]:
            print(HELP)
        case ["-m", module, *rest]:
            _prepare(cpu)
            sys.argv[:] = [module, *rank, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *rest] if os.path.exists(script):
            _prepare(cpu)
            sys.argv[:] = [script, *rank, *rest]
            if not getattr(sys.flags, "safe_path", sys.flags.isolated):
                sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python SCRIPT` has it
            runpy.run_path(script, run_name="__main__")
        case _:
            problem = f"no script is at {arguments[0]!r}; " if arguments else ""
            print(problem + USAGE, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
