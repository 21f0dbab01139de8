"""Run bitsandbytes' 8-bit AdamW without its wait for the device after every weight."""

from __future__ import annotations

import bitsandbytes
import torch


class AdamW8bit(bitsandbytes.optim.AdamW8bit):
    """8-bit AdamW whose kernels are queued in order behind torch's. Only reading paged state needs a wait."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        """Update every weight that has a gradient."""
        for group_index, group in enumerate(self.param_groups):
            for index, weight in enumerate(group["params"]):
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.init_state(group, weight, group_index, index)
                self.prefetch_state(weight)
                self.update_step(group, weight, group_index, index)
