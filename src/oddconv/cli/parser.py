"""The parser of a Typer app, on any Typer since 0.12.

Typer before 0.18 accepts releases of Click that it does not work with: every option becomes a switch, the switches are
on, and `--help` fails. So its commands are declared to Click again, in terms that every Click reads alike.
"""

import inspect
from types import UnionType
from typing import Annotated, Any, get_args

import typer

# Typer has no name for this class, which is Click's or, in later releases, its own.
UsageError: Any = typer.BadParameter.__base__


def parser_of(app: typer.Typer) -> Any:
    """The Click command that parses the app's arguments."""
    root: Any = typer.main.get_command(app)
    if tuple(map(int, typer.__version__.split(".")[:2])) >= (0, 18):
        return root
    import click

    return click.Group(
        commands=[
            click.Command(name, callback=command.callback, params=_parameters(command), help=command.help)
            for name, command in root.commands.items()
        ],
        callback=root.callback,
        params=_parameters(root),
        help=root.help,
        invoke_without_command=root.invoke_without_command,
        context_settings=root.context_settings,
    )


def without_unions(function: Any) -> Any:
    """Rewrite a command's `T | None` annotations as `T`, since Typer before 0.12.4 cannot read them."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        match get_args(parameter.annotation):
            case UnionType() as union, flag:
                parameter = parameter.replace(annotation=Annotated[get_args(union)[0], flag])
        parameters.append(parameter)
    function.__signature__ = inspect.Signature(parameters)
    return function


def _parameters(command: Any) -> list[Any]:
    import click

    parameters: list[click.Parameter] = []
    for p in command.params:
        common = {"type": p.type, "metavar": p.metavar, "required": p.required}
        if p.default is not None:
            common["default"] = p.default
        if isinstance(p, click.Argument):
            parameters.append(click.Argument([p.name], nargs=p.nargs, **common))
        elif isinstance(p.default, bool):
            parameters.append(click.Option([p.name, *p.opts], is_flag=True, help=p.help))
        else:
            parameters.append(click.Option([p.name, *p.opts], help=p.help, show_default=p.show_default, **common))
    return parameters
