"""The entry of an `nn.Module`, whose weights are saved in the form that its own library loads."""

import inspect
from typing import Any, cast

import torch
from typing_extensions import Self

from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._hf.models import PretrainedFiles, layout_of, origin_of
from restpoint._state.entry import Entry, EntryState
from restpoint._state.memo import CaptureMemo, outline_of
from restpoint._state.module_restore import UNINITIALIZED, VERSIONS, ModuleRestore
from restpoint._state.plan import RestorePlan
from restpoint._state.replacements import UpdateLog
from restpoint._state.weights import BareNames, find_aliases, weights_state
from restpoint._stores import join
from restpoint._torch.tensors import unsavable
from restpoint._torch.wrappers import bare_name, unwrap

_COUNT = "n_averaged"


class ModuleEntry(Entry):
    """All the weights, buffers and extra state of a module."""

    role = "weights"

    @classmethod
    def bind(cls, name: str, value: object, app_state: object) -> Self | None:
        module = unwrap(value)
        return cls(name, module) if isinstance(module, torch.nn.Module) else None

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        super().__init__(name)
        self.module: Any = module
        self._averager = None
        # An average of a Transformers or Diffusers model is saved as that model, with its count beside it.
        if (
            isinstance(module, torch.optim.swa_utils.AveragedModel)
            and layout_of(unwrap(module.module)) != Layout.MODULE
        ):
            self._averager, self.module = module, unwrap(module.module)
        self.layout = layout_of(self.module)
        self._keeps_variables = "keep_vars" in _parameters_of(self.module.state_dict)
        tables = (part for part in module.modules() if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag))
        self.mutated_in_forward = {id(table.weight) for table in tables if table.max_norm is not None}
        self._bare = BareNames(self.module, self.stand_ins)
        self._updates = UpdateLog()
        self._memo = CaptureMemo()
        self._versions = {
            bare_name(self.module, f"{path}." if path else "")[:-1]: {"version": part._version}
            for path, part in self.module.named_modules(remove_duplicate=False)
            if part._version != 1
        }
        self._pretrained = None if self.layout == Layout.MODULE else PretrainedFiles(self.module)

    def parameters(self) -> dict[str, torch.Tensor]:
        tensors, _ = self._split(self._state_dict())
        named = {bare_name(self.module, key): self.stand_ins.get(id(p), p) for key, p in self.module.named_parameters()}
        return named | tensors | named  # A state dict may hold a converted copy under a parameter's name.

    def held(self) -> dict[str, torch.Tensor]:
        return self._split(self._state_dict())[0]

    def members(self) -> list[str]:
        tensors, extra = self._split(self._state_dict())
        return [*tensors, *extra]

    def capture(self) -> EntryState:
        state_dict, pretrained = self._state_dict(), self._pretrained
        values = list(state_dict.values())
        outline = outline_of(values, list(state_dict)) if self._keeps_variables else None
        state = self._memo.recall(outline, values)
        if state is None or (pretrained and pretrained.aliases(cast(Any, state.tensors)) != state.aliases):
            state = self._describe(state_dict)
            self._memo.keep(outline if state.tree is None else None, values, state)
        # The rest can change while the tensors stay as they are. A name with a slash belongs to the extra state.
        tensors: Any = state.tensors
        state.details |= self._updates.details(
            {name: tensors[name] for name in sorted(state.buffers) if name[:1] != "/"}
        )
        if origin := origin_of(self.module):
            state.details["base"] = origin
        if pretrained:
            state.details |= pretrained.details
            configs = pretrained.configs(tensor for name, tensor in tensors.items() if name[:1] != "/")
            state.files = {join(self.folder, key): data for key, data in configs.items()}
        return state

    def _describe(self, state_dict: dict[str, Any]) -> EntryState:
        tensors, extra = self._split(state_dict)
        details: dict[str, Any] = {"class": type(self.module).__name__, VERSIONS: self._versions}
        for name, cause in [(name, cause) for name, tensor in tensors.items() if (cause := unsavable(tensor))]:
            if not torch.nn.parameter.is_lazy(tensors.pop(name)):
                raise TypeError(f"state[{self.name!r}] cannot be saved at {name}: {cause}.")
            details.setdefault(UNINITIALIZED, []).append(name)
        return weights_state(
            self,
            tensors,
            extra,
            layout=self.layout,
            weight_files=traits_of(self.layout).file,
            aliases=self._pretrained.aliases(tensors) if self._pretrained else find_aliases(tensors),
            buffers=self._buffers(tensors),
            details=details,
        )

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        if not (traits := traits_of(saved.layout)).whole_model:
            advice = "wrap it: restpoint.trainable(model)" if traits.trained_subset else "add the adapter to it first"
            return plan.mismatch(f"{self.name} is a whole model here, but {saved.layout} weights were saved; {advice}")
        extra = dict(saved.value() or {})
        self._plan_count(extra, plan)
        restore = ModuleRestore(self.name, self.module, self._bare, self._state_dict(), saved, plan)
        return restore.plan(extra, self._updates.recorded(saved))

    def _plan_count(self, extra: dict[str, Any], plan: RestorePlan) -> None:
        """Take an average's count of steps out of the extra state. A plain model can take an average's weights."""
        count = extra.pop(_COUNT, None)
        if self._averager is None or plan.skips(self.name, _COUNT):
            return
        if count is not None:
            plan.fill(f"{self.name}.{_COUNT}", count, self._averager.n_averaged)
        elif not plan.cast:  # Starting weights need no count.
            plan.mismatch(f"{self.name}: only one side has the extra state {_COUNT}")

    def _state_dict(self) -> Any:
        return self.module.state_dict(keep_vars=True) if self._keeps_variables else self.module.state_dict()

    def _split(self, state_dict: dict[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        tensors, extra = self._bare.split(state_dict)
        if self._averager is not None:
            extra[_COUNT] = self._averager.n_averaged
        return tensors, extra

    def _buffers(self, tensors: dict[str, torch.Tensor]) -> set[str]:
        if self._keeps_variables:
            return {name for name, tensor in tensors.items() if not isinstance(tensor, torch.nn.Parameter)}
        return {bare_name(self.module, name) for name, _ in self.module.named_buffers()} & set(tensors)


def _parameters_of(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {"keep_vars" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in parameters}
