"""A config never overrides a value that the caller of `main` gave, even if that value is the default."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import tiny


@pytest.fixture
def config(script, tmp_path):
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(tiny.flags(script, seed=2, warmup_steps=1)))
    return str(path)


def stored(args):
    return yaml.safe_load(Path(args.output_dir, "args.yaml").read_text())


def test_the_runner_takes_the_callers_seed_and_the_rest_from_the_config(script, config):
    module = tiny.SCRIPTS[script]
    module.main(args := module.Args(config=config, seed=0))
    assert (stored(args)["seed"], stored(args)["warmup_steps"]) == (0, 1)
    tiny.assert_same_run(tiny.result(args.output_dir), tiny.run(script, seed=0, warmup_steps=1))


def test_a_script_refuses_a_config_in_args_and_names_parse(script, config):
    module = tiny.PLAIN[script]
    with tiny.refused("parse"):
        module.main(module.Args(config=config, seed=0))
    assert [module.parse(["--config", config, *flags]).seed for flags in ([], ["--seed", "0"])] == [2, 0]


@pytest.mark.parametrize("script", ["sft"])
@pytest.mark.parametrize("modules", [tiny.PLAIN, tiny.SCRIPTS], ids=["script", "runner"])
def test_replace_wins_over_a_config_that_has_been_read(script, config, modules):
    module = modules[script]
    module.main(args := replace(module.parse(["--config", config]), seed=0))
    assert (stored(args)["seed"], stored(args)["warmup_steps"]) == (0, 1)


@pytest.mark.parametrize("script", ["sft"])
def test_a_config_that_replace_adds_is_refused_since_the_callers_values_are_unknown(script, config):
    module = tiny.SCRIPTS[script]
    assert replace(module.Args(config=config), seed=0).seed == 0
    with tiny.refused("parse"):
        module.main(replace(module.Args(seed=0), config=config))


def test_the_demo_does_not_override_a_value_that_equals_its_default():
    module = tiny.SCRIPTS["ppo"]
    default = module.Args().temperature
    assert module.Args(demo=True).temperature != default
    for args in (module.Args(demo=True, temperature=default), replace(module.Args(demo=True), temperature=default)):
        assert (args.temperature, args.batch_size) == (default, 32)
    with tiny.refused("parse"):
        module.main(replace(module.Args(temperature=default), demo=True))
