"""PPO in trl 1.12.0, and SFT and reward modelling in trl 1.20.0. It runs in the peer's environment.

The one argument is a JSON object of settings.
"""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl


def load(path: str, classifier: bool = False) -> Any:
    if classifier:
        return transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=1, dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def ppo_trainer(job: dict, rows: list[dict], tokenizer: Any, settings: dict, generated: list[int]) -> Any:
    from trl.experimental import ppo

    def counted(policy: Any, queries: torch.Tensor, *rest: Any) -> Any:
        ids, logits = generate(policy, queries, *rest)
        generated.append((ids[:, queries.shape[1] :] != tokenizer.pad_token_id).sum().item())
        return ids, logits

    generate, ppo.ppo_trainer.batch_generation = ppo.ppo_trainer.batch_generation, counted
    tokenizer.padding_side = "left"
    settings |= {
        "total_episodes": job["steps"] * len(rows),
        "response_length": job["response_length"],
        "temperature": 1.0,
    }
    config = ppo.PPOConfig(**settings, num_ppo_epochs=job["epochs"], num_sample_generations=0)
    data = datasets.Dataset.from_list([{"input_ids": tokenizer.encode(row["prompt"])} for row in rows])
    policy, reference, reward, critic = (load(job[key], key == "scorer") for key in ["model"] * 2 + ["scorer"] * 2)
    return ppo.PPOTrainer(config, tokenizer, policy, reference, reward, data, critic, eval_dataset=data)


def main(job: dict) -> None:
    torch.set_flush_denormal(True)  # as in our scripts
    rows = [json.loads(line) for line in Path(job["rows"]).read_text(encoding="utf-8").splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    if tokenizer.pad_token is None:  # a token of its own would need a wider embedding; this one is never sampled
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(188)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in our scripts
    settings = {"output_dir": job["output_dir"], "use_cpu": not job["gpu"], "bf16": job["gpu"]}
    settings |= {"gradient_checkpointing": False}
    settings |= {"report_to": "none", "save_strategy": "no", "learning_rate": 3e-6, "optim": "adamw_torch_fused"}
    settings |= {"per_device_train_batch_size": job["micro_batch"]}
    settings |= {"gradient_accumulation_steps": job["batch_size"] // job["micro_batch"]}
    data = datasets.Dataset.from_list(rows)
    tokens: list[int] = []
    if job["script"] != "ppo":
        settings |= {"max_steps": job["steps"], "train_sampling_strategy": "group_by_length"}
    if job["script"] == "sft":
        trainer = trl.SFTTrainer(load(job["model"]), trl.SFTConfig(**settings), None, data, None, tokenizer)
    elif job["script"] == "reward_model":
        data = data.map(lambda row: {"length": max(map(len, tokenizer([row["chosen"], row["rejected"]]).input_ids))})
        config = trl.RewardConfig(**settings, remove_unused_columns=False)
        trainer = trl.RewardTrainer(load(job["model"], True), config, None, data, None, tokenizer)
    else:
        trainer = ppo_trainer(job, rows, tokenizer, settings, tokens)

    def counted_step(model: Any, inputs: dict, *rest: Any) -> Any:
        tokens.append(inputs["attention_mask"].sum().item())
        return step(model, inputs, *rest)

    class Log(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            with Path(job["output_dir"], "metrics.jsonl").open("a") as file:
                print(json.dumps({"train/tokens": sum(tokens)}), file=file)
            tokens.clear()

    step, trainer.training_step = trainer.training_step, counted_step
    trainer.add_callback(Log())
    trainer.train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
