"""tool_use.diff: the tool's tokens are read but never trained, and a policy can learn to call it."""

import itertools
import random
from statistics import mean, stdev

import torch
from patching import assert_gradient, in_float64, patched, tool, watched
from test_variants import TOOL, WORDS

import grpo
import tiny

CALL = 5  # the id of `e`, which calls the tool
ROWS = [{"prompt": prompt} for prompt in ("a", "b c d", "d a", "c c a b d")]
FLAGS = WORDS | {"batch_size": 64, "total_episodes": 64, "group_size": 4, "num_ppo_epochs": 1, "response_length": 9}
LOOKUP = '''
import hashlib


def secret(prompt):
    return hashlib.sha256(prompt.encode()).digest()[0] % 2


def look_up(prompt, response):
    return " " + "ab"[secret(prompt)]


def reward(prompts, responses):
    """The tool says a or b, and the answer is then c or d."""
    return [y.split()[-1:] == ["cd"[secret(x)]] for x, y in zip(prompts, responses)]
'''


def replay(ids, start, most_calls, limit):
    """Walk through an episode, and check that each call has its result. Gives the sampled places, and the calls."""
    sampled, calls, t = [], 0, start
    while t < len(ids):
        sampled.append(t)
        t += 1
        if ids[t - 1] == CALL and calls < most_calls:
            prompt, whole = tiny.tokenizer("words").batch_decode([ids[:start], ids[:t]])
            result = tiny.tokenizer("words").encode(tool(prompt, whole.removeprefix(prompt)))
            if t + len(result) - start >= limit:
                assert t == len(ids)
                return sampled, calls
            assert ids[t : t + len(result)] == result and t + len(result) < len(ids)
            calls, t = calls + 1, t + len(result)
    assert 0 not in ids[start:-1] and (ids[-1] == 0 or len(ids) - start == limit)
    return sampled, calls


def test_the_tools_tokens_are_read_and_get_no_loss():
    flags = {"reference": tiny.model(kind="words", seed=1), "max_tool_calls": 2, "micro_batch_tokens": 40}
    out = watched("grpo", patched("tool_use"), ROWS, kl_coef=0.3, **FLAGS | TOOL | flags)
    lm, reference = in_float64(WORDS["model_name_or_path"]), in_float64(flags["reference"])
    scores, loss, counts = out.rollouts[0].scores.tolist(), 0, set()
    for i, (ids, start, _) in enumerate(out.rollouts[0].texts):
        (sampled, calls), group = replay(ids, start, 2, 9), scores[i - i % 4 :][:4]
        own = [t - start for t in sampled]
        new, ref = (tiny.response_logprobs(x, ids[:start], ids[start:], 0.7)[own] for x in (lm, reference))
        advantage = (scores[i] - mean(group)) / (stdev(group) + 1e-4)
        loss += (-advantage * new + 0.3 * ((ref - new).exp() - (ref - new) - 1)).mean() / 64
        counts.add(calls)
    assert counts == {0, 1, 2} and out.metrics[0]["objective/tool_tokens"] > 0
    assert_gradient(out.grads[0], lm, loss)


def test_no_calls_give_the_weights_of_plain_grpo():
    one_turn = tiny.run("grpo", ROWS, patched("tool_use"), max_tool_calls=0, **FLAGS | TOOL)
    torch.testing.assert_close(one_turn.weights, tiny.run("grpo", ROWS, grpo, **FLAGS).weights, rtol=0, atol=0)


def test_a_tool_with_empty_results_changes_no_sample(tmp_path):
    """So each turn goes on with fresh random numbers, and the turns together keep to --response_length."""
    (tmp_path / "tool.py").write_text("def silent(prompt, response): return ''")
    flags = FLAGS | {"model_name_or_path": tiny.model(kind="words", max_position_embeddings=14)}  # no token to spare
    turns = watched("grpo", patched("tool_use"), ROWS, tool_fn=f"{tmp_path}/tool.py:silent", tool_token="e", **flags)
    plain = watched("grpo", grpo, ROWS, **flags)
    assert [text.ids for text in turns.rollouts[0].texts] == [text.ids for text in plain.rollouts[0].texts]


def test_a_tool_must_return_a_string(tmp_path):
    (tmp_path / "tool.py").write_text("def number(prompt, response): return 42")
    with tiny.refused("--tool_fn", 42):
        tiny.run("grpo", ROWS, patched("tool_use"), tool_fn=f"{tmp_path}/tool.py:number", tool_token="e", **FLAGS)


def test_a_secret_of_unseen_prompts_is_learnt_only_with_the_tool(tmp_path):
    """SFT shows mostly guesses, a few calls, and no secret. Without the tool, the policy makes a result up."""
    prompts = [{"prompt": " ".join(words)} for words in itertools.product("abcd", repeat=5)]
    random.Random(0).shuffle(prompts)
    rows, unseen = prompts[:512], prompts[512:]
    forms = [" c", " d"] * 4 + [" e a c", " e b d"]
    quick = {"micro_batch_tokens": 4096, "save_steps": 0}
    flags = {"model_name_or_path": tiny.model(kind="words", hidden_size=32, initializer_range=0.06), "max_steps": 80}
    demonstrations = [row | {"completion": form} for row in rows[:40] for form in forms]
    start = tiny.run("sft", demonstrations, batch_size=64, learning_rate=1e-2, **flags | quick).folder

    (tmp_path / "lookup.py").write_text(LOOKUP)
    flags = {"tool_fn": f"{tmp_path}/lookup.py:look_up", "reward_fn": f"{tmp_path}/lookup.py:reward", "tool_token": "e"}
    flags |= {"model_name_or_path": str(start), "held_out": unseen, "micro_batch_tokens": 4096}
    flags |= {"batch_size": 128, "total_episodes": 128 * 60, "group_size": 8, "response_length": 4}
    flags |= {"temperature": 1, "kl_coef": 0, "learning_rate": 3e-3}
    accuracy = {}
    for calls in (1, 0):
        metrics = watched("grpo", patched("tool_use"), rows, max_tool_calls=calls, **FLAGS | flags).metrics
        accuracy[calls] = metrics[0]["initial/scores"], metrics[-1]["eval/scores"]
    print(f"Accuracy on 512 unseen prompts, before and after: {accuracy[1]} with the tool, {accuracy[0]} without")
    assert accuracy[1][0] < 0.7 and accuracy[1][1] > 0.95 and max(accuracy[0]) < 0.6
