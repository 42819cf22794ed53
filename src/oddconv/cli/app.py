"""The `oddconv` command's entry point: registers the subcommands, and turns errors into messages and exit statuses."""

import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import oddconv
from oddconv.cli.bench import bench
from oddconv.cli.build import build
from oddconv.cli.convert import convert
from oddconv.cli.demo import demo
from oddconv.cli.doctor import doctor
from oddconv.cli.inspection import inspect
from oddconv.cli.interrupt import INTERRUPTED, prompt_interrupts
from oddconv.cli.parser import UsageError, parser_of, without_unions
from oddconv.cli.run import run
from oddconv.cli.terminal import USER_ERRORS, describe, notices, say

BAD_INPUT = 2

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for _command in (demo, run, inspect, convert, build, bench, doctor):
    app.command()(without_unions(_command))


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Run models with deformable, sparse and depthwise transposed convolutions. Try: oddconv demo"""
    if version:
        print(f"oddconv {oddconv.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    words = _with_ray_address(sys.argv[1:] if arguments is None else arguments)
    try:
        with prompt_interrupts(), notices():
            status = parser_of(app).main(words, "oddconv", standalone_mode=False)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except UsageError as error:
        say(f"oddconv: {error.format_message()} (see --help)")
        return BAD_INPUT
    except USER_ERRORS as error:
        say(f"oddconv: {describe(error)}")
        return BAD_INPUT
    if status == INTERRUPTED:
        say("oddconv: interrupted")
    return int(status or 0)


def _with_ray_address(words: Sequence[str]) -> list[str]:
    """Spell a bare `--ray` as `--ray=local`, since Typer has no options whose value may be left out."""
    address = re.compile(r"local|auto|ray://.+|[^/=]+:\d+")
    return [
        "--ray=local" if word == "--ray" and not address.fullmatch(following) else word
        for word, following in zip(words, [*words[1:], ""], strict=False)
    ]
