"""Generate docs/api.md from the docstrings, and the table of docs/settings.md: `python -m tests.reference_pages`."""

import inspect
import json
import re
import textwrap
from dataclasses import MISSING, fields
from operator import attrgetter
from pathlib import Path

from annotationlib import Format

import codebooks
import manyheads
from codebooks.options import DesignOptions
from orchestrator.config.options import OPTIONS
from orchestrator.reports.page import Report
from orchestrator.workflows.comparison_output import Comparison

SETTINGS_PATH = Path(__file__).parent.parent / "docs/settings.md"
API_PATH = SETTINGS_PATH.with_name("api.md")
_SETTINGS_HEADER = ("Key", "Flag", "Keyword", "Default", "Description")
_API_INTRODUCTION = """\
# API reference

`python -m tests.reference_pages` generates this page from the docstrings. [Python API and settings](settings.md) is an
introduction. The examples assume `import manyheads, codebooks, numpy`, the tables train.csv and test.csv with a column
`label`, and new.csv without it. Later examples use the runs and the `model` that earlier ones create.
"""
_SECTION_NAMES = {
    "Training": ("train", "sweep", "extend", "CodeClassifier"),
    "Prediction": ("load_model", "Model", "predict", "evaluate", "export"),
    "Analysis": ("compare", "Comparison", "report", "Report", "audit"),
    "Codebooks": (
        *("design", "Codebook", "codebooks.MatrixCodebook.from_matrix"),
        *("codebooks.write_csv", "codebooks.read_csv", "codebooks.draw"),
    ),
    "Errors": ("InputError",),
}
_PUBLIC_MEMBERS = {
    "CodeClassifier": ("code_book_", "fit", "predict", "predict_proba", "decision_function", "margins"),
    "Model": ("predict", "predictions", "probabilities", "margins", "evaluate"),
    "Codebook": ("class_count", "column_count", "corrects", "upper_bound", "optimal", "encode", "get_summary"),
    "Comparison": ("table",),
}
_RESULT_CLASSES = {"Comparison": Comparison, "Report": Report}  # Functions return them, and users never import them.
_MIN_SHARED_KEYWORDS = 3  # From this count, the keywords that `train` describes are only named.


def list_public_objects():
    """Return each documented function, class and method by its name on the page, in the order of the page."""
    objects = {}
    for name in (name for names in _SECTION_NAMES.values() for name in names):
        if name.startswith("codebooks."):
            objects[name] = attrgetter(name.removeprefix("codebooks."))(codebooks)
        else:
            objects[name] = _RESULT_CLASSES.get(name) or getattr(manyheads, name)
        members = {f"{name}.{member}": getattr(objects[name], member) for member in _PUBLIC_MEMBERS.get(name, ())}
        objects |= {member_name: member for member_name, member in members.items() if callable(member)}
    return objects


def parse_docstring(documented):
    """Return the sections of a Google-style docstring by title. The title of the introduction is empty."""
    introduction, *parts = re.split(r"(?m)^([A-Z][a-z]+):\n", inspect.getdoc(documented))
    sections = {title: textwrap.dedent(text).strip() for title, text in zip(parts[::2], parts[1::2], strict=True)}
    return {"": introduction.strip(), **sections}


def parse_entries(section):
    """Return the descriptions in an Args, Attributes or Raises section by name."""
    entries = re.findall(r"(?m)^([\w*]+): (.*(?:\n +.*)*)", section)
    return {name: " ".join(description.split()) for name, description in entries}


def get_parameters(documented):
    """Return the parameters by their names in a docstring. A class has some only if it documents its constructor."""
    if inspect.isclass(documented) and "Args" not in parse_docstring(documented):
        return {}
    parameters = inspect.signature(documented, annotation_format=Format.STRING).parameters.values()
    prefixes = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {prefixes.get(item.kind, "") + item.name: item for item in parameters if item.name != "self"}


def _format_table(header, rows):
    lines = [f"| {' | '.join(cell.replace('|', r'\|') for cell in row)} |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def _format_annotation(annotation):
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return f"`{re.sub(r'\b(\w+\.)+(?=[A-Z])', '', text)}`"  # without module names


def _format_signature(name, parameters):
    signature = inspect.Signature([item.replace(annotation=item.empty) for item in parameters.values()])
    prefix = "" if "." in name else "manyheads."
    return f"```text\n{textwrap.fill(f'{prefix}{name}{signature}', 120, subsequent_indent='    ')}\n```"


def _format_parameters(name, parameters, descriptions):
    """Return the table of `parameters`, followed by the names of those that `train` describes in the same words."""
    train_descriptions = {} if name == "train" else parse_entries(parse_docstring(manyheads.train)["Args"])
    shared = [key for key in parameters if key in descriptions and descriptions[key] == train_descriptions.get(key)]
    shared = [key for key in shared if parameters[key].kind == inspect.Parameter.KEYWORD_ONLY]
    shared = shared if len(shared) >= _MIN_SHARED_KEYWORDS else []
    rows = {key: (item.annotation, descriptions[key]) for key, item in parameters.items() if key not in shared}
    if name == "design":
        del rows["**options"]
        rows |= {item.name: (item.type, OPTIONS[f"code.{item.name}"].help) for item in fields(DesignOptions)}
    cells = [(f"`{key}`", _format_annotation(annotation), text) for key, (annotation, text) in rows.items()]
    table = _format_table(("Parameter", "Type", "Description"), cells)
    names = ", ".join(f"`{key}`" for key in shared)
    return table + ("\n" + textwrap.fill(f"As in [`train`](#train): {names}.", 120) if shared else "")


def _format_attributes(name, documented, descriptions):
    members = {member: getattr(documented, member) for member in _PUBLIC_MEMBERS.get(name, ())}
    descriptions |= {key: " ".join(member.__doc__.split()) for key, member in members.items() if not callable(member)}
    rows = [(f"`{key}`", text) for key, text in descriptions.items()]
    return _format_table(("Attribute", "Description"), rows) if rows else ""


def _format_object(name, documented):
    sections = parse_docstring(documented)
    parameters = get_parameters(documented)
    is_method = name.partition(".")[0] in _PUBLIC_MEMBERS and "." in name
    blocks = [f"{'####' if is_method else '###'} `{name}`"]
    if parameters or not inspect.isclass(documented):
        blocks.append(_format_signature(name, parameters))
    blocks.append(sections[""])
    if "Examples" in sections:
        blocks.append(f"```pycon\n{sections['Examples']}\n```")
    if "Args" in sections:
        blocks.append(_format_parameters(name, parameters, parse_entries(sections["Args"])))
    blocks.append(_format_attributes(name, documented, parse_entries(sections.get("Attributes", ""))))
    blocks += [f"**{title}:** {sections[title]}" for title in ("Returns", "Yields", "Raises") if title in sections]
    return "\n\n".join(block.strip() for block in blocks if block)


def _format_link(name):
    suffix = "-1" if name == "Report" else ""  # The heading of `report` has the same anchor, and comes first.
    return f"[`{name}`](#{name.replace('.', '').lower()}{suffix})"


def render_api_page():
    """Return the text of docs/api.md."""
    rows = []
    titles = {}
    for title, names in _SECTION_NAMES.items():
        rows.append((title, ", ".join(map(_format_link, names))))
        titles[names[0]] = f"## {title}\n\n"
    blocks = [titles.get(name, "") + _format_object(name, item) for name, item in list_public_objects().items()]
    return "\n".join([_API_INTRODUCTION, _format_table(("Topic", "Names"), rows), "\n\n".join(blocks), ""])


def _build_settings_row(option):
    flag = f"`{option.info.usage}`" if option.flag else ""
    if option.info.commands:
        flag += f" ({', '.join(option.info.commands)})"
    keyword = f"`{option.keyword}`" if option.flag and not option.info.commands else ""
    if option.info.fallback:
        default = option.info.fallback
    elif option.default is MISSING:
        default = "required"
    else:
        default = "" if option.default in (None, ()) else f"`{json.dumps(option.default).strip('"')}`"
    return f"`{option.key}`", flag, keyword, default, option.info.description


def render_settings_page():
    """Return the text of docs/settings.md with a current table."""
    table = _format_table(_SETTINGS_HEADER, map(_build_settings_row, OPTIONS.values()))
    pattern = re.escape(_format_table(_SETTINGS_HEADER, [])) + r"(\|.*\n)*"
    text, count = re.subn(pattern, lambda _: table, SETTINGS_PATH.read_text("utf-8"))
    assert count == 1
    return text


if __name__ == "__main__":
    SETTINGS_PATH.write_text(render_settings_page(), "utf-8")
    API_PATH.write_text(render_api_page(), "utf-8")
