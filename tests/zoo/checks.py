"""Train one subject, and compare what restpoint makes of it with what its own library does."""

import dis
import json
import random
import traceback
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

import restpoint
from support.comparing import bytes_of
from zoo.results import Check, Outcome, Verdict

OUTPUT_TOLERANCE = 1e-3
"""How far outputs may differ, as a share of the largest one. A merge changes the order of the arithmetic."""
MERGE_TOLERANCE = 1e-4
"""The same for a merged tensor."""
EVALUATION_TOLERANCE = 1e-6
"""The same for the weights that `optimizer.eval()` computes. All other tensors must be equal bit for bit."""
FIRST_SEED, RESTART_SEED = 1, 2


class Difference(Exception):
    """A result is not what it should be."""


class Declined(Exception):
    """restpoint went on, but said that it could not do what the check asks for."""


class Trial:
    """The runs of one subject in the current folder. Each check has a control, in which restpoint takes no part."""

    def __init__(self, subject):
        self.subject = subject
        state = self.start(FIRST_SEED)
        for step in range(1, subject.last_step + 1):
            subject.train_step(state, step)
            if step == subject.stop_step:
                self.at_stop = leaves({**state_dicts(state), "rng": torch.get_rng_state()})
                self.rngs_at_stop = torch.get_rng_state(), np.random.get_state(), random.getstate()
                torch.save(state_dicts(state), "stop.pt")
        self.unbroken = leaves(state_dicts(state))
        self.unbroken_outputs = subject.outputs(subject.trained_model(state))
        if not self.unbroken_outputs or not all(map(is_finite, [*self.unbroken_outputs, *state["model"].parameters()])):
            raise FloatingPointError("Training does not give finite weights and outputs.")

        # Loads and exports start from the checkpoint at the stop, so that a faulty resume does not spoil them too.
        self.live = self.model_at_stop()
        self.live_outputs = subject.outputs(self.live)
        self.live_tensors = leaves(self.live.state_dict())

    def start(self, seed):
        for seed_with in (torch.manual_seed, np.random.seed, random.seed):
            seed_with(seed)
        return self.subject.build_state()

    def model_at_stop(self):
        state = self.start(FIRST_SEED)
        for step in range(1, self.subject.stop_step + 1):
            self.subject.train_step(state, step)
        return self.subject.trained_model(state)

    def control_and_test(self, check):
        """Return the two functions of a check. Each raises if its result is not right."""
        return {
            Check.RESUME: (self.resume_with_torch, self.resume),
            Check.VERIFY: (lambda: self.library_loaded, lambda: self.checkpoint.verify()),
            Check.LOAD: (lambda: self.library_loaded, lambda: self.expect_loads(self.checkpoint.location)),
            Check.EXPORT: (lambda: self.library_loaded, lambda: self.expect_loads(self.export("export"))),
            Check.HUB_NAMES: (lambda: self.library_loaded, self.export_with_hub_names),
            Check.MERGE: (lambda: self.library_merged, self.merge),
        }[check]

    def resume_with_torch(self):
        state = self.start(RESTART_SEED)
        for name, saved in torch.load("stop.pt", weights_only=False).items():
            state[name].load_state_dict(saved)
        setters = (torch.set_rng_state, np.random.set_state, random.setstate)
        for set_state, rng in zip(setters, self.rngs_at_stop, strict=True):
            set_state(rng)
        for step in range(self.subject.stop_step + 1, self.subject.last_step + 1):
            self.subject.train_step(state, step)
        self.expect_unbroken(state)

    @cached_property
    def library_loaded(self):
        self.subject.save(self.live, "library")
        model = self.subject.load("library")
        expect_close_outputs(self.subject.outputs(model), self.live_outputs)
        return model

    @cached_property
    def kept_tensors(self):
        """The live tensors that come through the library's own save and load, and so must come through ours."""
        loaded = leaves(self.library_loaded.state_dict()) if "library_loaded" in vars(self) else {}
        return {name: leaf for name, leaf in self.live_tensors.items() if loaded.get(name) == leaf}

    @cached_property
    def library_merged(self):
        """The library's merge uses up the live model, so this is the last control of a case."""
        self.subject.merge(self.live).save_pretrained("library_merged")
        torch.manual_seed(0)
        model = self.subject.load_merged("library_merged")
        expect_close_outputs(self.subject.outputs(model), self.live_outputs)
        return model

    def train_in_run(self, seed, last_step):
        state = self.start(seed)
        with restpoint.Run("run", state, progress=False, signals=False) as run:
            first_step = run.step + 1
            for step in run.steps(last_step):
                self.subject.train_step(state, step)
        return state, first_step

    @cached_property
    def checkpoint(self):
        state, _ = self.train_in_run(FIRST_SEED, self.subject.stop_step)
        self.after_save = leaves({**state_dicts(state), "rng": torch.get_rng_state()})
        return restpoint.open("run")

    def resume(self):
        saved_step = self.checkpoint.step
        expect_equal(self.after_save, self.at_stop, "Saving changed the state: ")
        state, first_step = self.train_in_run(RESTART_SEED, self.subject.last_step)
        if first_step != saved_step + 1:
            raise Difference(f"The run went on with step {first_step}.")
        self.expect_unbroken(state)

    def export(self, folder, **options):
        location = self.checkpoint.export(folder, no_processor=True, **options)
        provenance = json.loads(Path(folder, "restpoint.json").read_text())["contents"]["provenance"]
        if provenance["source"]["evaluation"] is False:
            raise Declined(
                "The export warns that it cannot compute the evaluation weights, and has the training weights."
            )
        return location

    def export_with_hub_names(self):
        self.expect_loads(self.export("hub_names", hub_names=True))
        expect_equal(stored_shapes("hub_names"), stored_shapes("library"))

    def merge(self):
        folder = self.export("merged", merge=True)
        torch.manual_seed(0)
        model = load_or_differ(self.subject.load_merged, folder)
        expect_close_outputs(self.subject.outputs(model), self.live_outputs)
        if "library_merged" in vars(self):
            try:
                expect_same_merge(model, self.library_merged)
            except Difference:
                expect_same_merge(model, self.merged_untied())

    def merged_untied(self):
        """The library adds a layer's update to all that share its weight, which a miniature's outputs may not show."""
        model = self.model_at_stop()
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
        return self.subject.merge(model)

    def expect_unbroken(self, state):
        expect_equal(leaves(state_dicts(state)), self.unbroken)
        outputs = self.subject.outputs(self.subject.trained_model(state))
        expect_equal(leaves({"outputs": outputs}), leaves({"outputs": self.unbroken_outputs}))

    def expect_loads(self, folder):
        model = load_or_differ(self.subject.load_checkpoint, folder)
        found = leaves(model.state_dict())
        if self.subject.has_evaluation_weights:
            for name, tensor in self.live.state_dict().items():
                expect_close(name, model.state_dict()[name], tensor, EVALUATION_TOLERANCE)
        else:
            expect_equal({name: found.get(name) for name in self.kept_tensors}, self.kept_tensors)
        expect_close_outputs(self.subject.outputs(model), self.live_outputs)


def judge(test):
    """Run restpoint's side of a check."""
    try:
        test()
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, Difference):
            return Verdict(Outcome.WRONG, str(error))
        if is_refusal(error):
            return Verdict(Outcome.REFUSED, str(error))
        return Verdict(Outcome.CRASHED, describe(error))
    return Verdict(Outcome.RIGHT)


def is_refusal(error):
    """Tell an error that restpoint raises on purpose from one that merely passes through it."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    from_own_raise = (
        frame.f_globals["__name__"].startswith("restpoint.")
        and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    )
    return isinstance(error, restpoint.CheckpointError | Declined) or (
        isinstance(error, ValueError | TypeError) and from_own_raise
    )


def describe(error):
    if isinstance(error, Difference):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {message} ({Path(place.filename).name}:{place.lineno})"


def load_or_differ(load, folder):
    try:
        return load(str(folder))
    except Exception as error:
        raise Difference(f"Its library cannot load it. {describe(error)}") from error


def state_dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def leaves(value, path=""):
    """Flatten a state into a copy that compares bit for bit, by path."""
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        value = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    if isinstance(value, torch.Tensor):
        return {path: (value.dtype, tuple(value.shape), bytes_of(value))}
    if isinstance(value, np.ndarray):
        return {path: (value.dtype, value.shape, value.tobytes())}
    if isinstance(value, Mapping):
        # An optimizer's state may be keyed by the parameters themselves, which differ from run to run.
        parts = [(index if torch.is_tensor(key) else key, part) for index, (key, part) in enumerate(value.items())]
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    else:
        return {path: repr(value) if isinstance(value, bool | int | float | str | None) else type(value)}
    return {inner: leaf for key, part in parts for inner, leaf in leaves(part, f"{path}/{key}").items()}


def expect_same_merge(model, wanted):
    found = model.state_dict()
    for name, tensor in wanted.state_dict().items():
        expect_close(name, found.get(name), tensor, MERGE_TOLERANCE)


def stored_shapes(folder):
    shapes = {}
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes.update({name: file.get_slice(name).get_shape() for name in file.offset_keys()})
    return shapes


def is_finite(tensor):
    return bool(tensor.isfinite().all())


def expect_equal(found, wanted, preface=""):
    if names := sorted(name for name in found.keys() | wanted.keys() if found.get(name) != wanted.get(name)):
        raise Difference(f"{preface}{len(names)} of {len(wanted)} values differ, such as {names[0].lstrip('/')}.")


def expect_close(name, found, wanted, tolerance):
    if found is None or found.shape != wanted.shape:
        raise Difference(f"{name} is missing, or has another shape.")
    if torch.equal(found, wanted):
        return
    gap, scale = (found.double() - wanted.double()).abs().max(), wanted.double().abs().max()
    if not gap <= tolerance * scale:
        raise Difference(f"{name} is off by {gap:.2g}, where its largest value is {scale:.2g}.")


def expect_close_outputs(found, wanted):
    if len(found) != len(wanted):
        raise Difference(f"The model has {len(found)} outputs, not {len(wanted)}.")
    for index, pair in enumerate(zip(found, wanted, strict=True)):
        expect_close(f"Output {index}", *pair, OUTPUT_TOLERANCE)
