"""A fixed sample of the zoo is right, and a sweep outlives its cases and goes on where it stopped."""

import subprocess
import sys

import pytest

from support import processes
from support.scripts.zoo import sweep_with_dying_cases
from zoo.results import Check, Outcome, Result, Verdict, is_due, read_results

# One or two of each family, with the architectures whose names, ties or layers have tripped restpoint before.
SAMPLE = [
    "causal/MixtralForCausalLM",
    "causal/Qwen3MoeForCausalLM",
    "causal/MambaForCausalLM",
    "seq2seq/T5ForConditionalGeneration",
    "masked/BertForMaskedLM",
    "vision/ViTForImageClassification",
    "speech/Wav2Vec2ForCTC",
    "vision-language/LlavaForConditionalGeneration",
    "diffusers/UNet2DConditionModel",
    "diffusers/FluxTransformer2DModel",
    "peft/lora+dora",
    "peft/lokr",
    "torch/AdamW",
    "torch/LBFGS",
    "bitsandbytes/AdamW8bit",
]


@pytest.mark.slow
def test_every_check_of_the_sample_counts_and_is_right(tmp_path):
    command = [sys.executable, "-m", "zoo", "--results", tmp_path / "zoo.jsonl", *SAMPLE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stderr
    results = read_results(tmp_path / "zoo.jsonl").values()
    assert {"/".join(result.case.split("/")[:2]) for result in results} == set(SAMPLE)
    outcomes = [verdict.outcome for result in results for verdict in result.verdicts.values()]
    assert set(outcomes) == {Outcome.RIGHT}, done.stderr
    assert f"| **All** | {len(results)} | {len(results)} | {len(outcomes)} | 0 | 0 | 0 | 0 | 0 |" in done.stdout


@pytest.mark.parametrize(
    ("commit", "rerun", "due"),
    [
        ("a", [], False),
        ("b", [], True),
        ("b", [Outcome.WRONG], False),
        ("a", [Outcome.REFUSED], True),
    ],
)
def test_a_result_holds_for_its_commit_unless_only_some_outcomes_are_rerun(commit, rerun, due):
    result = Result("torch/SGD", "a", {Check.RESUME: Verdict(Outcome.RIGHT), Check.EXPORT: Verdict(Outcome.REFUSED)})
    assert is_due(result, commit, rerun) is due
    assert is_due(None, commit, rerun)


def test_a_result_from_uncommitted_code_never_holds():
    assert is_due(Result("torch/SGD", "a-dirty", {}), "a-dirty", [])


@pytest.mark.slow
def test_a_case_that_dies_or_hangs_is_crashed_and_the_sweep_goes_on(tmp_path):
    assert processes.run(sweep_with_dying_cases, tmp_path / "zoo.jsonl") == 0
    results = read_results(tmp_path / "zoo.jsonl")
    assert {case: list(result.verdicts.values()) for case, result in results.items()} == {
        "torch/SGD/dies": [Verdict(Outcome.RIGHT), Verdict(Outcome.CRASHED, "The process ended with status -9.")],
        "torch/SGD/hangs": [Verdict(Outcome.RIGHT), Verdict(Outcome.CRASHED, "The process hung.")],
        "torch/SGD/sound": [Verdict(Outcome.RIGHT), Verdict(Outcome.RIGHT)],
    }
