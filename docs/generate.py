"""Writes the two reference pages, and the pin of the public surface. `make reference` runs it."""

import ast
import enum
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import typer

import memlease as ml
from memlease_server import config
from memlease_server.cli import app

ROOT = Path(__file__).parents[1]
PIN = ROOT / "tests/release/surface.txt"
MODULES = [ml, *(getattr(ml, name) for name in ml._ON_DEMAND)]
# Other classes' constructors are private.
CONSTRUCTED = [ml.Client, ml.Group, ml.Holder, ml.device.Locator, ml.lms.DummyScheduler]
CONSTRUCTED += [ml.torch.CheckpointReader, ml.torch.CheckpointWriter]
PROTOCOLS = ["__enter__", "__cuda_array_interface__", "__dlpack__", "__dlpack_device__"]
PROTOS = ["memory", "lease", "buffer", "region", "barrier", "group", "stats", "local"]
HEADERS = {
    "service": "\n| call | request | response | meaning |\n|---|---|---|---|\n",
    "message": "\n| field | number | type | meaning |\n|---|---|---|---|\n",
    "enum": "\n| value | number | meaning |\n|---|---|---|\n",
}

PYTHON_PAGE = """<!-- Written by `make reference`, from the docstrings. -->
# Python reference

`ml` is `memlease`. What is listed here is public, and later releases keep it. Any other name is
private, and so is a constructor that is not shown. `memlease.v1` is the code for
[the RPCs](rpcs.md).

A size is an int, or text such as `"1.5GiB"`. A `device` is [a name](allocating.md#devices). A
timeout is in seconds, and `math.inf` waits for ever. `Bytes` is anything with the buffer protocol,
and a class's bases follow `<`. A wrong argument raises `ValueError` or `TypeError`.
"""
RPC_PAGE = """<!-- Written by `make reference`, from the comments in proto/. -->
# RPC reference

The package is `memlease.v1`, and later releases only add to it. The services are
[MemoryService](#memoryservice), [BarrierService](#barrierservice) and
[StatsService](#statsservice). [Error](#error) lists the errors, and
[Other languages](other-languages.md) has examples.
"""


class Entry(NamedTuple):
    name: str
    form: str  # What follows the name: a signature, bases or a value.
    doc: str | None


class Verbatim(str):
    __repr__ = str.__str__


def signature(function) -> str:
    def short(annotation):
        if annotation is inspect.Parameter.empty:
            return annotation
        return Verbatim(re.sub(r"(\w+\.)+(?=\w)|~_?|'", "", inspect.formatannotation(annotation)))

    found = inspect.signature(function)
    parameters = [
        each.replace(annotation=short(each.annotation))
        for each in found.parameters.values()
        if each.name != "self"
    ]
    result = found.empty if inspect.isclass(function) else short(found.return_annotation)
    text = str(found.replace(parameters=parameters, return_annotation=result))
    if inspect.isgeneratorfunction(getattr(function, "__wrapped__", None)):
        return text.replace("-> Iterator", "-> AbstractContextManager")
    return text.replace("->", "-> awaitable") if inspect.iscoroutinefunction(function) else text


def members(owner: type) -> list[str]:
    """With those of its private bases, and those that only instances have."""
    names = []
    for each in owner.__mro__:
        if each.__module__.startswith("memlease") and (each is owner or not is_public(each)):
            names += [*vars(each), *vars(each).get("__annotations__", ())]
            for method in filter(inspect.isfunction, vars(each).values()):
                names += attributes_set_by(method)
    return sorted({name for name in names if name[0] != "_" or name in PROTOCOLS})


def attributes_set_by(method) -> list[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except OSError:  # A dataclass has made it.
        return []
    stores = [node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store)]
    return [node.attr for node in stores if re.fullmatch(r"self\.\w+", ast.unparse(node))]


def is_public(thing: object) -> bool:
    return any(getattr(each, name) is thing for each in MODULES for name in each.__all__)


def describe(name: str, thing: object) -> Iterator[Entry]:
    if inspect.isclass(thing):
        bases = [each.__name__ for each in thing.__bases__ if is_public(each) or is_foreign(each)]
        form = signature(thing) if thing in CONSTRUCTED else ""
        yield Entry(name, form + f" < {', '.join(bases)}" * bool(bases), inspect.getdoc(thing))
        for member in members(thing):
            yield from describe(f"{name}.{member}", getattr(thing, member, None))
    elif inspect.isroutine(thing):
        yield Entry(name, signature(thing), inspect.getdoc(thing))
    elif isinstance(thing, int):
        yield Entry(name, f" = {thing.value if isinstance(thing, enum.Enum) else thing}", None)
    else:
        has_doc = isinstance(thing, property) or type(thing).__name__.endswith("_descriptor")
        yield Entry(name, "", inspect.getdoc(thing) if has_doc else None)


def is_foreign(base: type) -> bool:
    return base is not object and not base.__module__.startswith("memlease")


def python_surface() -> dict[str, list[Entry]]:
    """By the heading and the introduction of each section."""
    sections = {}
    for module in MODULES:
        prefix = module.__name__.replace("memlease", "ml")
        things = [(f"{prefix}.{name}", getattr(module, name)) for name in module.__all__]
        things.sort(key=lambda pair: (inspect.isclass(pair[1]), is_error(pair[1]), pair[0]))
        title = f"## {prefix}" + f"\n\n{inspect.getdoc(module)}" * (module is not ml)
        sections[title] = [entry for pair in things for entry in describe(*pair)]
    return sections


def is_error(thing: object) -> bool:
    return inspect.isclass(thing) and issubclass(thing, Exception)


def python_page() -> Iterator[str]:
    yield PYTHON_PAGE
    first_with: dict[tuple[str, str | None], str] = {}
    for title, entries in python_surface().items():
        yield f"\n{title}\n\n"
        for name, form, doc in entries:
            first = first_with.setdefault((name.split(".")[-1], doc), name)
            if doc and first != name:
                form, doc = "", f"As `{first}`."
            is_member = bool(re.search(r"\b[A-Z]\w*\.", name))
            head = f"**`{name}`**" + f"`{form}`" * bool(form)
            item = "- " + textwrap.indent(f"{head}\\\n{doc}" if doc else head, "  ").lstrip()
            yield textwrap.indent(item, "  " * is_member) + "\n"


def commands() -> Iterator[str]:
    program = typer.main.get_command(app)
    yield from (f"memlease {each.opts[0]}" for each in program.params)
    for name, command in sorted(program.commands.items()):
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        words = [
            (each.name.upper() + "..." * (each.nargs < 0), each.required) for each in arguments
        ]
        yield " ".join(
            ["memlease", name, *(word if needed else f"[{word}]" for word, needed in words)]
        )
        for each in command.params:
            if each not in arguments:
                value = "" if each.is_flag else " VALUE"
                default = f" = {each.default}" if each.default not in (None, False, "") else ""
                yield f"memlease {name} {'/'.join(each.opts + each.secondary_opts)}{value}{default}"


def variables() -> list[str]:
    """The client's. The daemon's are its settings."""
    files = [*ROOT.glob("client/**/*.py"), *ROOT.glob("common/**/*.py")]
    source = "".join(each.read_text() for each in files)
    names = set(re.findall(r"MEMLEASE_\w*[A-Z]\b", source)) - {"MEMLEASE_HOOKS"}
    return [f"variable {name}" for name in sorted(names)]


def surface() -> list[str]:
    entries = [entry for section in python_surface().values() for entry in section]
    settings = [f"setting {key}" for key in sorted(config.PARSERS)]
    python = sorted(entry.name + entry.form for entry in entries)
    return [*python, *commands(), *settings, *variables()]


def rpc_page() -> Iterator[str]:
    yield RPC_PAGE
    for file in sorted(ROOT.glob("proto/memlease/v1/*.proto"), key=lambda f: PROTOS.index(f.stem)):
        yield f"\n## {file.name}\n"
        yield from proto_file(file.read_text())


def proto_file(text: str) -> Iterator[str]:
    """The files keep to one statement a line, with its comment above it."""
    header, choice, choice_note = "", "", ""
    for comment, line in re.findall(r"((?:^ *//.*\n)*)^ *([^/ \n].*)", text, re.MULTILINE):
        prose = re.sub(r"(?m)^ *// ?", "", comment).strip()
        prose = re.sub(r"(?m)^  ", "    ", prose)  # What is indented is a table.
        cell, paragraph = " ".join(prose.split()), f"\n{prose}\n" * bool(prose)
        if line.startswith(("syntax", "package", "import")):
            yield paragraph
        elif found := re.match(r"(service|message|enum) (\w+)", line):
            yield f"\n### {found[2]}\n{paragraph}" + "\nIt has no fields.\n" * line.endswith("}")
            header = HEADERS[found[1]]
        elif found := re.match(r"oneof (\w+)", line):
            choice, choice_note = f", one of `{found[1]}`", cell
        elif line == "}":
            choice = ""
        else:
            if found := re.fullmatch(r"rpc (\w+)\((.*)\) returns \((.*)\);", line):
                cells = [f"`{found[1]}`", linked(found[2]), linked(found[3])]
            else:
                kind, name, number = re.fullmatch(r"(?:(.*) )?(\w+) = (\d+);", line).groups()
                cells = [f"`{name}`", number, *[linked(kind or "") + choice] * bool(kind)]
            yield header + f"| {' | '.join([*cells, f'{choice_note} {cell}'.strip()])} |\n"
            header = choice_note = ""


def linked(kind: str) -> str:
    escaped = kind.replace("<", "&lt;")
    return re.sub(r"\b[A-Z]\w+", lambda name: f"[{name[0]}](#{name[0].lower()})", escaped)


def pages() -> dict[Path, str]:
    texts = {"python-api.md": python_page(), "rpcs.md": rpc_page()}
    return {
        ROOT / "docs" / name: re.sub(r"\n{3,}", "\n\n", "".join(parts)).rstrip() + "\n"
        for name, parts in texts.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
    today = surface()
    if broken := [line for line in PIN.read_text().splitlines() if line not in today]:
        advice = f"If no user's code can break, delete these from {PIN} and run this again:"
        sys.exit("\n  ".join([f"The public surface has changed. {advice}", *broken]))
    PIN.write_text("\n".join(today) + "\n")
