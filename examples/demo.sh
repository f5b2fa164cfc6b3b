#!/usr/bin/env bash
# Train, get killed, resume bit for bit, list the run, and generate text from a checkpoint.
# Arguments go to train_lm.py:  examples/demo.sh --model distilbert/distilgpt2
set -euo pipefail
examples=$(dirname "$0")
scratch=$(mktemp -d "${TMPDIR:-/tmp}/restpoint-demo.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
export HF_HUB_DISABLE_PROGRESS_BARS=1 TRANSFORMERS_VERBOSITY=error

# A real model takes seconds a step on a CPU, and a gigabyte a checkpoint.
case " $* " in *" --model"*) set -- --steps 4 --every 2 --batch 2 "$@" ;; esac

printf '\n== 1. Train unbroken; train again, killed with SIGKILL and resumed; compare every checkpoint\n\n'
restpoint drill --verbose --folder "$scratch" -- python "$examples/train_lm.py" --out '{run}' "$@"

printf '\n== 2. List the run that was killed\n\n'
restpoint ls "$scratch/killed"

printf '\n== 3. Load its newest checkpoint with from_pretrained, and generate\n\n'
newest=$(restpoint show --json "$scratch/killed" | python -c 'import json, sys; print(json.load(sys.stdin)["location"])')
python "$examples/generate.py" "$newest"
