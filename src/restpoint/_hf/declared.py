"""What Transformers' classes declare, read from the installed source: importing it takes longer than most exports.

This is only a shortcut. Where it does not explain every name, the library itself is asked.
"""

import ast
import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from restpoint._export.configs import Config


class Declared(NamedTuple):
    prefix: str = ""
    """The base model's prefix, which the loader adds or strips as needed."""
    ties: dict[str, str] = {}  # noqa: RUF012
    """Each name that may be tied, and the name that it is tied to."""
    ignored: tuple[str, ...] = ()
    """Patterns of stored names that the loader ignores."""


def declared_by(config: Config) -> Declared:
    models, architectures = _models(), config.get("architectures")
    package = str(config.get("model_type")).replace("-", "_")
    if models is None or not package.isidentifier() or not isinstance(architectures, list) or not architectures:
        return Declared()
    file = models / package / f"modeling_{package}.py"
    if not file.is_file():
        return Declared()
    classes = {node.name: node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef)}

    def attribute(owner: object, name: str, kind: type) -> Any:
        if not isinstance(owner, str) or owner not in classes:
            return kind()
        for node in classes[owner].body:
            if isinstance(node, ast.Assign) and any(getattr(target, "id", "") == name for target in node.targets):
                try:
                    value = ast.literal_eval(node.value)
                except ValueError:  # Worked out at import.
                    return kind()
                return value if isinstance(value, kind) else kind()
        inherited = (attribute(getattr(parent, "id", None), name, kind) for parent in classes[owner].bases)
        return next(filter(None, inherited), kind())

    return Declared(
        attribute(architectures[0], "base_model_prefix", str),
        attribute(architectures[0], "_tied_weights_keys", dict),
        tuple(attribute(architectures[0], "_keys_to_ignore_on_load_unexpected", list)),
    )


def needs_no_vocabulary(tokenizer_class: str) -> bool:
    """Whether this tokenizer works on bytes or characters, so that its config is all that it has."""
    models = _models()
    for file in models.glob("*/tokenization_*.py") if models else ():
        if f"\nclass {tokenizer_class}(" in (source := file.read_text("utf-8")):
            return "vocab_files_names" not in source
    return False


def _models() -> Path | None:
    spec = importlib.util.find_spec("transformers")
    return Path(spec.origin).parent / "models" if spec and spec.origin else None
