"""What the fork server of `tiny.start` does once, so that each process that it forks starts seconds sooner."""

import gc

import bitsandbytes  # noqa: F401 (peft imports it on first use)
import peft  # noqa: F401
import transformers

import tiny

for name in ("GPT2Model", "LlamaModel", "BertModel"):
    getattr(transformers, name)
tiny.load(tiny.ROOT / "tests/released/model")  # the first load imports much more
transformers.AutoTokenizer.from_pretrained(tiny.ROOT / "tests/released/model")
gc.freeze()
