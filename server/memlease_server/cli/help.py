"""Command classes that keep Python's type names out of `--help`.

Typer labels each parameter with its type, such as `<bool>` for a flag or `<list[str]>` for an
argument. Those labels mean nothing to someone at a shell.
"""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    """A subcommand of `memlease`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Typer keeps the line breaks of a docstring's later paragraphs, which then wrap badly.
        paragraphs = (self.help or "").split("\n\n")
        self.help = "\n\n".join(" ".join(each.split()) for each in paragraphs)

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_types(super().get_params(ctx))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return the words of the usage line, with each argument shown as its metavar."""
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        words = [str(each.metavar) if each.required else f"[{each.metavar}]" for each in arguments]
        return ["[OPTIONS]", *words]


class Group(TyperGroup):
    """The `memlease` command itself."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_types(super().get_params(ctx))


def _hide_types(params: list[Any]) -> list[Any]:
    for param in params:
        if param.param_type_name == "argument":
            # Typer has no setting for an argument's type label, so its method is replaced.
            param.display_type_rich = lambda ctx: None
        elif param.is_flag:
            param.metavar = ""
    return params
