"""PPO with a value head in trl 0.11.4, against a sentiment classifier. It runs in the peer's environment.

The one argument is a JSON object of settings. `config` in it goes to PPOConfig.
"""

import json
import random
import sys
from pathlib import Path

import torch
import transformers
import trl


def main(job: dict) -> None:
    torch.set_flush_denormal(True)  # as in our scripts
    settings = {"batch_size": job["batch_size"], "mini_batch_size": job["micro_batch"], "adap_kl_ctrl": False}
    settings |= {"gradient_accumulation_steps": job["batch_size"] // job["micro_batch"], "learning_rate": 3e-6}
    settings |= {"ppo_epochs": job["epochs"]}
    config = trl.PPOConfig(**settings | job.get("config", {}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], pad_token="<|endoftext|>")
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "summary_dropout_prob"], 0.0)
    transformers.set_seed(config.seed)
    policy = trl.AutoModelForCausalLMWithValueHead.from_pretrained(job["model"], **no_dropout)
    reference = trl.create_reference_model(policy, job.get("num_shared_layers"))
    optimizer = torch.optim.Adam(policy.parameters(), config.learning_rate, eps=1e-5, fused=True)
    warmup, steps = job.get("warmup_steps", 0), job["steps"]
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: (done + 1) / warmup if done < warmup else 1 - (done - warmup) / (steps - warmup)
    )
    trainer = trl.PPOTrainer(config, policy, reference, tokenizer, optimizer=optimizer, lr_scheduler=schedule)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(job["scorer"])
    words = transformers.AutoTokenizer.from_pretrained(job["scorer"])
    texts = [json.loads(line)["prompt"] for line in Path(job["rows"]).read_text(encoding="utf-8").splitlines()]
    rng, size = random.Random(config.seed), config.batch_size
    stream = [text for _ in range(job["steps"] * size // len(texts) + 1) for text in rng.sample(texts, len(texts))]
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": job["response_length"], "pad_token_id": 50256}
    sampling |= {"eos_token_id": None, "remove_padding": False}  # never stop early

    folder = Path(job["output_dir"])
    folder.mkdir(parents=True, exist_ok=True)
    for step in range(job["steps"]):
        prompts = stream[step * size : (step + 1) * size]
        queries = [torch.tensor(tokenizer.encode(prompt)) for prompt in prompts]
        responses = trainer.generate(queries, batch_size=size, return_prompt=False, **sampling)
        whole = [x + y for x, y in zip(prompts, tokenizer.batch_decode(responses, skip_special_tokens=True))]
        with torch.no_grad():
            scores = classifier(**words(whole, padding=True, return_tensors="pt")).logits[:, 1]
        kl = float(trainer.step(queries, responses, list(scores))["objective/kl"])
        metrics = {"step": step + 1, "objective/scores": scores.mean().item(), "objective/kl": kl}
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(metrics | {"objective/response_length": sum(map(len, responses)) / size}), file=file)
    policy.pretrained_model.save_pretrained(folder)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
