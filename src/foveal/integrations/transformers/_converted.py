"""What the attention layers of a converted model share."""

from typing import Any, NoReturn

import torch

from foveal.integrations.transformers._attention import check_keywords
from foveal.integrations.transformers._mask import NAME


class ConvertedLayer(torch.nn.Module):
    """It keeps the original layer's submodules under their names, so checkpoints do not change."""

    def __init__(self, original: Any, format: str) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        self.config, self.layer_idx, self.format = original.config, original.layer_idx, format
        self.scaling, self.training = original.scaling, original.training

    def extra_repr(self) -> str:
        return f"format={self.format!r}"

    def check_call(self, keywords: dict[str, Any]) -> None:
        if (name := self.config._attn_implementation) != NAME:
            raise ValueError(
                f"attn_implementation is {name!r}, but a converted model runs only {NAME!r}; set"
                f" that, or for {name!r} load the model again and do not convert it"
            )
        check_keywords(keywords)
        if self.training and self.config.attention_dropout:
            raise ValueError("a converted model has no attention dropout; call model.eval()")

    def without_gradient(self, heads: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Make a backward pass raise, since it would silently omit attention's gradient."""
        if not torch.is_grad_enabled():
            return heads
        return _WithoutGradient.apply(heads, hidden, *self.parameters())


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return heads.view_as(heads)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise RuntimeError("a converted model has no gradients; train it without convert_deepseek")
