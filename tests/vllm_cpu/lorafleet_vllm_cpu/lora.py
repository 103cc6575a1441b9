"""The LoRA product in plain torch."""

from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class SlotBySlot(PunicaWrapperCPU):
    """vLLM's own CPU version copies an adapter's weights once for each token."""

    def update_metadata(self, *args, **kwargs):
        super().update_metadata(*args, **kwargs)
        self._rows = _rows_by_slot(self.token_lora_indices)

    def add_lora_linear(self, y, x, lora_a_stacked, lora_b_stacked, scale, output_slices, **_):
        outputs = y.view(-1, y.shape[-1]).split(list(output_slices), dim=1)
        for slot, rows in self._rows.items():
            inputs = x.view(-1, x.shape[-1])[rows]
            for output, a, b in zip(outputs, lora_a_stacked, lora_b_stacked, strict=True):
                output.index_add_(0, rows, inputs @ a[slot, 0].T @ b[slot, 0].T, alpha=scale)

    def add_lora_embedding(self, y, x, lora_b_stacked, **_):
        for slot, rows in self._rows.items():
            y.index_add_(0, rows, x[rows] @ lora_b_stacked[slot, 0].T)

    def add_lora_logits(self, y, x, lora_a_stacked, lora_b_stacked, scale, **_):
        for slot, rows in _rows_by_slot(self.sampler_indices[: len(x)]).items():
            a, b = lora_a_stacked[slot, 0], lora_b_stacked[slot, 0]
            y[:, : len(b)].index_add_(0, rows, x[rows] @ a.T @ b.T, alpha=scale)  # y is padded


def _rows_by_slot(slots):
    used = (slot for slot in slots.unique().tolist() if slot >= 0)
    return {slot: (slots == slot).nonzero().flatten() for slot in used}
