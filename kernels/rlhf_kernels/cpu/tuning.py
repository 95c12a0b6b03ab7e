"""The one call through which a script takes all of the CPU tricks."""

from torch import nn

from .products import speed_up_linear_layers


def tune_for_cpu(root: nn.Module, *, is_compiled: bool = False, is_sharded: bool = False) -> None:
    """Make the transformers models inside `root` quicker, in place. Their numbers change only by rounding."""
    for name, module in list(root.named_modules()):
        if type(module).__name__ == "NewGELUActivation":  # GPT-2's, which torch has as one operation
            root.set_submodule(name, nn.GELU("tanh"))
    if not is_compiled and not is_sharded and all(p.is_cpu for p in root.parameters()):
        speed_up_linear_layers(root)
