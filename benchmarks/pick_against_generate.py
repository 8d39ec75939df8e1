"""What `moeperf pick` predicts for granite's experts, against the time that they take in transformers' `generate`.

The two are interleaved 7 times, with transformers.grouped_mm, one thread and a 128-token prompt. Only time inside the
experts counts. transformers maps the weights from the checkpoint's file, where they start 24 bytes past a cache line.
Calls are slower there, so the model is also timed on aligned copies.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from common import run
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE, PROMPT, NEW_TOKENS, TURNS = "ibm-granite/granite-3.1-1b-a400m-instruct", 128, 24, 7
EXPERTS = "grouped_mm"


def timed_model(aligned):
    """The model, and a list that gets the seconds of each call of any layer's experts."""
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16, experts_implementation=EXPERTS)
    seconds = []
    for layer in model.model.layers:
        experts = layer.block_sparse_moe.experts
        if aligned:
            # As loaded, the weights are mapped from the file, where they do not start on a cache line.
            experts.load_state_dict(
                {name: tensor.clone() for name, tensor in experts.state_dict().items()}, assign=True
            )
        experts.register_forward_pre_hook(lambda *_: seconds.append(-time.perf_counter()))
        experts.register_forward_hook(lambda *_: seconds.append(seconds.pop() + time.perf_counter()))
    return model, seconds


def real_rates(model, seconds, prompt):
    seconds.clear()
    model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
    prefill, *decodes = torch.tensor(seconds).view(-1, len(model.model.layers)).sum(1).tolist()
    return 1 / statistics.median(decodes), PROMPT / prefill


def predicted_rates(kernel):
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--kernel={kernel}", "--threads=1", f"--prompt={PROMPT}", "--json=pick.json"]
        run(folder, "pytest_moeperf", "pick", GRANITE, *options)
        recommended = json.loads(Path(folder, "pick.json").read_text())["recommended"]
    return recommended["decode_tokens_per_s"], recommended["prefill_tokens_per_s"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    models = {"as loaded": timed_model(aligned=False), "aligned": timed_model(aligned=True)}
    text = (Path(__file__).parents[1] / "docs/accuracy.md").read_text()
    prompt = AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt").input_ids[:, :PROMPT]
    turns = [
        (
            predicted_rates(f"transformers.{EXPERTS}"),
            {name: real_rates(*loaded, prompt) for name, loaded in models.items()},
        )
        for _ in range(1 + TURNS)
    ][1:]
    for name in models:
        for place, phase in enumerate(("decode", "prefill")):
            pairs = [(ours[place], real[name][place]) for ours, real in turns]
            ratio, texts = statistics.median(a / b for a, b in pairs), (f"{a:.3g} for {b:.3g}" for a, b in pairs)
            print(f"{name}, {phase}: predicted / real tokens/s = {ratio:.2f} ({', '.join(texts)})")
