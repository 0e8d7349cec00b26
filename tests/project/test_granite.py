"""docs/examples/granite.py on the real model. test_pretrained_peers.py runs it on a tiny one."""

import os
import runpy

import pytest

from build_support.toolchain import ROOT
from support.runners import run_python

EXAMPLE = ROOT / "docs/examples/granite.py"
PROMPT, TOKENS = "Explain a mixture of experts in two sentences.", 40


@pytest.mark.skipif(not os.environ.get("MOE_GRANITE"), reason="MOE_GRANITE=1 downloads 2.7 GB")
def test_the_greedy_text_is_that_of_transformers():
    import torch
    import transformers

    example = runpy.run_path(str(EXAMPLE))
    folder = example["download"]()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer(example["CHAT"].format(PROMPT), return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0]
    expected = tokenizer.decode(tokens[prompt.input_ids.shape[1] :], skip_special_tokens=True)
    del model
    printed = run_python(EXAMPLE, "--prompt", PROMPT, "--tokens", str(TOKENS), timeout=1200)
    assert len(expected) > 50 and f"{expected}\ntokens per second: " in printed
