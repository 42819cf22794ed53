"""`python -m oddconv.compat SCRIPT [ARGUMENT...]`: run a script after `install()`."""

import os
import runpy
import sys

from oddconv.compat import install

USAGE = "usage: python -m oddconv.compat (SCRIPT | -m MODULE) [ARGUMENT...]"


def main(arguments: list[str]) -> int:
    # torch.distributed.launch puts this option before everything else, but it is meant for the script.
    """Run the script or module that `arguments` name, with the rest as its own. Returns the exit status."""
    rank = [arguments.pop(0)] if arguments and arguments[0].startswith(("--local-rank=", "--local_rank=")) else []
    match arguments:
        case ["-h" | "--help"]:
            print(USAGE)
        case ["-m", module, *rest]:
            install()
            sys.argv[:] = [module, *rank, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *rest] if os.path.exists(script):
            install()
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
