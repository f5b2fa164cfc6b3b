"""Reads the tensors of a TorchScript archive, whose pickle is a tree of compiled modules."""

from collections.abc import Iterable

from restpoint._foreign.base import ForeignEntry
from restpoint._foreign.contents import weights_entry
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.saved import SavedReader
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.reader import Traits
from restpoint._format.tensors import StoredTensor


class TorchScriptReader(SavedReader):
    """Reads a file that `torch.jit.save` wrote. Its code is neither read nor run."""

    kind = "torchscript"
    traits = Traits(compiled=True)

    @classmethod
    def recognises_file(cls, folder: Folder, key: str) -> bool:
        return super().recognises_file(folder, key) and _is_compiled(folder.torch_file(key).value)

    def read_entries(self) -> Iterable[ForeignEntry]:
        tensors: dict[str, StoredTensor] = {}
        waiting, seen = [("", self.tree)], {id(self.tree)}
        for prefix, module in waiting:
            for name, value in module.fields.items():
                path = f"{prefix}{name}"[-2000:] if isinstance(name, str) else prefix
                if isinstance(value, StoredTensor):
                    tensors[path] = value
                elif _is_compiled(value) and id(value) not in seen:
                    seen.add(id(value))
                    waiting.append((f"{path}.", value))
        return [weights_entry("model", tensors)] if tensors else []


def _is_compiled(value: object) -> bool:
    return isinstance(value, Placeholder) and value.name.startswith("__torch__.")
