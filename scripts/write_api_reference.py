"""Writes docs/api.md from the docstrings of the public API, without importing the package."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT_DIRECTORY = Path(__file__).parents[1]
REFERENCE_PATH = ROOT_DIRECTORY / "docs/api.md"
HEADER = """\
# API reference

`make docs` generates this page from the docstrings. Shapes use N for the batch size, C, H and W for
the image dimensions, and K for the class count. Attacks and defenses take their settings by
keyword. A member is listed under the class that introduces it."""
EXPORTING_MODULES = "gcdbench", "gcdbench.defenses", "gcdbench.attacks"
OTHER_PATHS = (
    "gcdbench.api.serving.Defended",
    "gcdbench.contract.check_attack",
    "gcdbench.contract.check_defense",
    "gcdbench.errors.InputError",
    "gcdbench.models.endpoint.settings.EndpointSettings",
    "gcdbench.randomness.Streams",
    "gcdbench.runtime.classifier.Classifier",
    "gcdbench.storage.manifest.Manifest",
    "gcdbench.storage.rows.Row",
)


def format_docstring(docstring: griffe.Docstring) -> str:
    """Convert the sections of a Google-style docstring to Markdown lists."""
    text = re.sub(r"\n {8,}", " ", docstring.value)
    text = re.sub(r"^    (\*{0,2}\w+):", r"- `\1`:", text, flags=re.MULTILINE)
    text = re.sub(r"^(\w+):$", r"**\1:**\n", text, flags=re.MULTILINE)
    return re.sub(r"^    ", "", text, flags=re.MULTILINE)


def format_parameters(function: griffe.Function) -> str:
    """Return the parameters and their defaults, without annotations and the receiver."""
    (definition,) = ast.parse(function.source).body
    assert isinstance(definition, ast.FunctionDef)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(definition.args))


def is_field_with_default(attribute: griffe.Attribute) -> bool:
    """Return whether the class body declares it as `name: type = value`, and not as a ClassVar."""
    return re.match(r"[a-z]\w*: (?!ClassVar).* = ", attribute.source) is not None


def format_declaration(item: griffe.Object) -> str:
    """Return a function's signature, or a class's bases, constructor and default values."""
    if isinstance(item, griffe.Function):
        return f"{item.name}({format_parameters(item)})"
    if not isinstance(item, griffe.Class):
        return item.source.splitlines()[0]
    lines = [f"class {item.name}({', '.join(map(str, item.bases))})".removesuffix("()")]
    for member in item.members.values():
        # A dataclass's constructor has no source, and so no line number.
        if isinstance(member, griffe.Function) and member.name == "__init__" and member.lineno:
            lines.append(f"    {format_declaration(member)}")
        elif isinstance(member, griffe.Attribute) and is_field_with_default(member):
            lines.append(f"    {member.name} = {member.value}")
    return "\n".join(lines)


def iterate_blocks(item: griffe.Object, heading: str) -> Iterator[str]:
    """Yield the Markdown blocks of a class or a function, and of the members that it introduces."""
    yield heading
    yield f"```\n{format_declaration(item)}\n```"
    if item.docstring:
        yield format_docstring(item.docstring)
    if not isinstance(item, griffe.Class):
        return
    inherited_names = {name for base in item.mro() for name in base.members}
    members = [
        member
        for name, member in item.members.items()
        if member.docstring and not name.startswith("_") and name not in inherited_names
    ]
    yield "\n".join(
        f"- `{item.name}.{member.name}`: {' '.join(member.docstring.value.split())}"
        for member in members
        if isinstance(member, griffe.Attribute) and member.docstring
    )
    for member in members:
        # Only the methods for users have sections, such as Args, after the summary line.
        if isinstance(member, griffe.Function) and member.docstring and member.docstring.lines[1:]:
            yield from iterate_blocks(member, f"#### `{item.name}.{member.name}`")


def render_api_reference() -> str:
    """Return the page as Markdown."""
    modules = griffe.load("gcdbench", search_paths=[ROOT_DIRECTORY]).modules_collection
    blocks = [HEADER]
    for path in EXPORTING_MODULES:
        blocks.append(f"## {path}")
        for name in modules[path].exports:
            blocks += iterate_blocks(modules[path][name].final_target, f"### `{name}`")
    blocks.append("## Other modules")
    for path in OTHER_PATHS:
        module_path, _, name = path.rpartition(".")
        blocks += iterate_blocks(modules[path], f"### `{name}`\n\nIn `{module_path}`.")
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_api_reference(), encoding="utf-8")
