"""Runs the same seeded jobs under a stock Trainer class and under restpoint's, unbroken and killed several times.

Usage: python -m support.scripts.differential FOLDER SEED... It writes FOLDER/SEED/result.json for each. The libraries
are imported once, and each start of a job is a forked process, which is killed for real.
"""

import gc
import json
import logging
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import datasets
import peft
import sentence_transformers as st
import torch
import transformers
import trl
import xxhash
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.trainer_utils import get_last_checkpoint

import restpoint
from restpoint.integrations.transformers import TrainerMixin
from support.scripts.with_trainer import TEXT, Samples, SampleStream, build

CLASSES = {
    "sft": trl.SFTTrainer,
    "dpo": trl.DPOTrainer,
    "grpo": trl.GRPOTrainer,
    "seq2seq": transformers.Seq2SeqTrainer,
    "sentences": st.SentenceTransformerTrainer,
    "plain": transformers.Trainer,
}
ARGUMENTS = {
    "gradient_accumulation_steps": [1, 2, 3],
    "save_steps": [1, 2, 3],
    "save_strategy": ["steps", "steps", "epoch"],
    "eval_strategy": ["no", "steps", "epoch"],
    "save_total_limit": [None, 1],
    "dataloader_num_workers": [0, 0, 0, 2],
    "dataloader_drop_last": [False, True],
    "lr_scheduler_type": ["linear", "cosine", "reduce_lr_on_plateau"],
    "optim": ["adamw_torch", "adafactor", "sgd"],
    "neftune_noise_alpha": [None, None, 5.0],
}
OPTIONS = {
    "sft": {"lora": [False, True], "packing": [False, True], "stream": [False, False, True]},
    "dpo": {"sync_ref_model": [True, False], "lora": [False, False, True], "stream": [False, False, True]},
    "grpo": {"use_adaptive_entropy": [True, False], "num_iterations": [1, 1, 2], "lora": [False, True]},
    "seq2seq": {"predict_with_generate": [False, True], "stream": [False, False, True]},
    "sentences": {"loss": ["softmax", "ranking", "two sets"], "batch_sampler": ["batch_sampler", "no_duplicates"]},
    "plain": {"data": ["fixed", "augmented", "stream"], "train_sampling_strategy": ["random", "sequential"]},
}
KILL_HOOKS = ["on_step_begin", "on_pre_optimizer_step", "on_step_end"]
STEPS = 8


def draw(seed):
    """Each kind of job comes in turn, and the rest is drawn."""
    chooser, kind = random.Random(seed), list(CLASSES)[seed % len(CLASSES)]
    arguments, options = ({key: chooser.choice(x) for key, x in table.items()} for table in (ARGUMENTS, OPTIONS[kind]))
    if kind == "grpo":  # It samples completions to evaluate.
        arguments["eval_strategy"] = "no"
    if arguments["eval_strategy"] == "no" and arguments["lr_scheduler_type"] == "reduce_lr_on_plateau":
        arguments["lr_scheduler_type"] = "constant"
    if kind in ("sentences", "seq2seq"):
        arguments["neftune_noise_alpha"] = None
    steps = sorted(chooser.sample(range(2, STEPS), chooser.choice([2, 3])))
    kills = [(step, chooser.choice(KILL_HOOKS), chooser.choice(["SIGKILL", "SIGKILL", "SIGTERM"])) for step in steps]
    return {"kind": kind, "arguments": arguments, "options": options, "kills": kills}


def save_bases(folder):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(32)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")
    torch.manual_seed(0)
    t5 = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    bases = {
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, attention_dropout=0.1)),
        "bert": transformers.BertModel(transformers.BertConfig(**TEXT)),
        "t5": transformers.T5ForConditionalGeneration(t5),
    }
    for name, model in bases.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def text(number, length=3):
    return " ".join(f"w{3 + (number * 7 + place * 5) % 29}" for place in range(length + number % 3))


def rows(make, stream=False):
    """Give a training set of 14 samples, and a small one to evaluate on."""
    train, held_out = (datasets.Dataset.from_list(list(map(make, numbers))) for numbers in (range(14), (20, 21)))
    if stream:
        train = train.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4)
    return {"train_dataset": train, "eval_dataset": held_out}


def reward(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


def make_trainer(cls, kind, common, bases, lora=False, stream=False, **options):
    llama = str(bases / "llama")
    adapter = {"peft_config": peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM") if lora else None}
    if kind == "sft":
        args = trl.SFTConfig(**common, **options, max_length=8, packing_strategy="wrapped")
        return cls(llama, args=args, **rows(lambda n: {"text": text(n, 7)}, stream), **adapter)
    if kind == "dpo":
        args = trl.DPOConfig(**common, sync_ref_model=options["sync_ref_model"] and not lora, ref_model_sync_steps=2)
        data = rows(lambda n: {"prompt": text(n), "chosen": f" {text(n + 1)}", "rejected": f" {text(n + 2)}"}, stream)
        return cls(llama, args=args, **data, **adapter)
    if kind == "grpo":
        entropy = {"entropy_coef": 0.01, "entropy_target": 10.0}
        args = trl.GRPOConfig(**common, **options, **entropy, num_generations=2, max_completion_length=3)
        return cls(llama, reward_funcs=reward, args=args, **rows(lambda n: {"prompt": text(n)}), **adapter)
    if kind == "seq2seq":
        model, words = (
            x.from_pretrained(bases / "t5") for x in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer)
        )
        args = transformers.Seq2SeqTrainingArguments(**common, **options, generation_max_length=3)
        data = rows(lambda n: {"input_ids": words(text(n)).input_ids, "labels": words(text(n + 1)).input_ids}, stream)
        return cls(model, args, transformers.DataCollatorForSeq2Seq(words), processing_class=words, **data)
    if kind == "sentences":
        parts = [modules.Transformer(str(bases / "bert")), modules.Pooling(8), modules.Dense(8, 8), modules.Normalize()]
        model = st.SentenceTransformer(modules=parts, device="cpu")
        model.model_card_data.local_files_only = True
        pairs = rows(lambda n: {"a": text(n), "b": text(n + 14, 2)})
        labelled = rows(lambda n: {"a": text(n), "b": text(n + 14, 2), "label": n % 2})
        both = {name: {"ranking": pairs[name], "softmax": labelled[name]} for name in pairs}
        by_name = {"ranking": losses.MultipleNegativesRankingLoss(model), "softmax": losses.SoftmaxLoss(model, 8, 2)}
        args = st.SentenceTransformerTrainingArguments(**common, batch_sampler=options["batch_sampler"])
        data = {"ranking": pairs, "softmax": labelled, "two sets": both}[options["loss"]]
        return cls(model=model, args=args, loss=by_name.get(options["loss"], by_name), **data)
    data = options.pop("data")
    train = SampleStream() if data == "stream" else Samples("gpt2", 14, noisy=data == "augmented")
    args = transformers.TrainingArguments(**common, **({} if data == "stream" else options))
    return cls(build("gpt2"), args, train_dataset=train, eval_dataset=Samples("gpt2", 2, noisy=False))


def killer(step, hook, name):
    def kill(self, args, state, control, **_):
        if state.global_step == step:
            os.kill(os.getpid(), getattr(signal, name))

    return type("Killer", (transformers.TrainerCallback,), {hook: kill})()


def train(job, folder, bases, is_ours, kill):
    """Train from the newest checkpoint, and write down a digest of the weights and the evaluations."""
    logging.getLogger("restpoint").addHandler(logging.FileHandler(f"{folder}.log"))
    transformers.set_seed(0)
    quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none", "logging_strategy": "no"}
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": 2, "eval_steps": 2, "learning_rate": 0.01}
    common = {"output_dir": str(folder), "per_device_eval_batch_size": 2, **quiet, **sizes, **job["arguments"]}
    if common["lr_scheduler_type"] == "reduce_lr_on_plateau":
        common |= {"metric_for_best_model": "loss", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
        if job["options"].get("loss") == "two sets":
            common["metric_for_best_model"] = "softmax_loss"
    stock = CLASSES[job["kind"]]
    cls = type(stock.__name__, (TrainerMixin, stock), {}) if is_ours else stock
    trainer = make_trainer(cls, job["kind"], common, bases, **job["options"])
    trainer.remove_callback(transformers.PrinterCallback)
    if kill:
        trainer.add_callback(killer(*kill))
    trainer.train(resume_from_checkpoint=is_ours or get_last_checkpoint(folder))
    weights = torch.cat([tensor.flatten().float() for tensor in trainer.model.state_dict().values()])
    assert weights.isfinite().all()
    if is_ours and job["kind"] == "sentences" and restpoint.open(folder).step == STEPS:
        loaded = st.SentenceTransformer(restpoint.open(folder).location, device="cpu")
        assert (loaded.encode([text(1)]) == trainer.model.encode([text(1)])).all()
    history = trainer.state.log_history
    scores = [(row["step"], row[key]) for row in history for key in row if key.startswith("eval") and "loss" in key]
    Path(f"{folder}.json").write_text(json.dumps([xxhash.xxh3_64_hexdigest(weights.numpy().tobytes()), scores]))


def start(job, folder, *arguments):
    """Run `train` in a process of its own, and give its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    code = 0
    try:
        train(job, folder, *arguments)
    except restpoint.Preempted:
        code = -signal.SIGTERM
    except BaseException:
        Path(f"{folder}.error").write_text(traceback.format_exc())
        code = 1
    os._exit(code)


def compare(job, folder, bases, is_ours):
    """Tell how a job that was killed has ended: "exact", "differs", or the error that stopped it."""
    side = "ours" if is_ours else "stock"
    unbroken, broken = folder / f"{side}-unbroken", folder / f"{side}-broken"
    for run, kills in ((unbroken, [None]), (broken, [*job["kills"], None])):
        run.mkdir(parents=True)
        codes = [start(job, run, bases, is_ours, kill) for kill in kills]
        if Path(f"{run}.error").exists():
            return f"{run.name} failed: {Path(f'{run}.error').read_text()}"
        assert codes[-1] == 0, codes
    assert sum(code != 0 for code in codes) >= 1, codes
    return "exact" if Path(f"{unbroken}.json").read_text() == Path(f"{broken}.json").read_text() else "differs"


def main(home, *seeds):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    save_bases(bases := Path(home, "bases"))
    gc.freeze()  # Otherwise each child's collector would touch, and so copy, every page of the imports.
    for seed in seeds:
        job, folder = draw(int(seed)), Path(home, seed)
        result = {"job": job, "stock": compare(job, folder, bases, False), "ours": compare(job, folder, bases, True)}
        result["said"] = (folder / "ours-broken.log").read_text() if (folder / "ours-broken.log").exists() else ""
        (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
