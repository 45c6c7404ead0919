"""A reward for TRL's GRPOTrainer, whose data set has a column `reference` with each problem's source.

with Judge(device="cuda") as judge:
    GRPOTrainer(model, reward_funcs=kernel_reward_from(judge), train_dataset=problems).train()
"""

from collections.abc import Callable
from typing import Any

from fuselab import Judge

Completion = str | list[dict[str, str]]  # a text, or the messages of a conversation


def kernel_reward_from(judge: Judge) -> Callable[..., list[float]]:
    """Makes a reward function that judges each batch of completions at once."""

    def kernel_reward(completions: list[Completion], reference: list[str], **_: Any) -> list[float]:
        replies = [one if isinstance(one, str) else one[-1]["content"] for one in completions]
        rewards: list[float] = []
        for result in judge.check_many(zip(reference, replies, strict=True)):
            if result.status != "correct" or not result.own_kernel:
                rewards.append(0.0)
            else:  # the speed-up counts only as far as the time is in kernels of its own
                rewards.append(0.3 + (result.own_kernel_share or 0) * min(result.speedup or 0, 3))
        return rewards

    return kernel_reward
