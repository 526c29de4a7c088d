"""A model with a tower that only some rows use."""

import tiny
import torch
import transformers as hf


class Captioner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vision_tower, self.language_model, self.head = (torch.nn.Linear(4, n) for n in (4, 4, 2))

    def forward(self, words, labels, pixel_values=None):
        seen = 0 if pixel_values is None else self.vision_tower(pixel_values)
        logits = self.head(self.language_model(words + seen))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def captioner(text_only=(17,), **args):
    rows = [{"words": torch.randn(4), "labels": n % 2} for n in range(40)]
    rows = [row if n in text_only else row | {"pixel_values": torch.randn(4)} for n, row in enumerate(rows)]
    return hf.Trainer(
        Captioner(), tiny.arguments(use_cpu=True, per_device_train_batch_size=1, **args), train_dataset=rows
    )
