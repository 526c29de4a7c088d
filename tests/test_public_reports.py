"""Faults from public bug reports, rebuilt on tiny models. Each docstring names its report on GitHub."""

import numpy as np
import tiny
import torch
import transformers as hf
from faults import Faults
from torch.nn import functional

fault = Faults()


def whisper(first_label):
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    tokens = tiny.TOKENS | {"bos_token_id": tiny.END, "decoder_start_token_id": tiny.START}
    config = hf.WhisperConfig(
        d_model=8,
        num_mel_bins=4,
        max_source_positions=4,
        max_target_positions=8,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    rows = [
        {"input_features": torch.randn(4, 8), "labels": torch.tensor([first_label, 9, tiny.END])} for _ in range(32)
    ]
    return hf.Trainer(hf.WhisperForConditionalGeneration(config), tiny.arguments(), train_dataset=rows)


def listener(change):
    convolution = {"conv_dim": (8,), "conv_stride": (10,), "conv_kernel": (10,), "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**tiny.SIZES, **convolution, vocab_size=12, mask_time_prob=0, num_conv_pos_embeddings=4)
    generator = np.random.default_rng(0)
    rows = [
        {"input_values": generator.normal(size=150 + n % 50).astype("float32"), "labels": [4, 5, 6]} for n in range(200)
    ]
    rows[141] |= change

    def collate(rows):
        batch = hf.Wav2Vec2FeatureExtractor(return_attention_mask=True).pad(
            [{"input_values": row["input_values"]} for row in rows], return_tensors="pt"
        )
        labels = [torch.tensor(row["labels"]) for row in rows]
        return {**batch, "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)}

    return hf.Trainer(hf.Wav2Vec2ForCTC(config), tiny.arguments(), collate, rows)


class Wrapped(torch.nn.Module):
    def __init__(self, extra=None, reduction="mean"):
        super().__init__()
        self.body, self.extra, self.reduction = tiny.bert(), extra or {}, reduction

    def forward(self, input_ids, attention_mask, labels):
        logits = self.body(input_ids, attention_mask).logits
        return {
            "loss": functional.cross_entropy(logits, labels, reduction=self.reduction),
            "logits": logits,
            **self.extra,
        }


@fault("start-token-doubled", "decoder_start_token_id", severity="warn")
def whisper_labels_keep_the_start_token(broken):
    """huggingface/transformers#29973"""
    return whisper(tiny.START if broken else 8)


@fault("token-out-of-range", "70")
def whisper_with_a_larger_tokenizer(broken):
    """huggingface/transformers#25503"""
    return whisper(70 if broken else 8)


@fault("label-out-of-range", "row 141", "vocab_size=13")
def ctc_label_beyond_the_vocabulary(broken):
    """phineas-pta/fine-tune-whisper-vi#1"""
    return listener({"labels": [4, 12 if broken else 11]})


@fault("weights-become-nan", "ctc_zero_infinity", "141")
def ctc_clip_shorter_than_its_text(broken):
    """huggingface/transformers#28582"""
    return listener({"input_values": np.ones(20 if broken else 90, "float32")})


@fault("collator-does-not-pad", "input_values", "row 141")
def one_clip_with_an_extra_dimension(broken):
    """huggingface/transformers#11580"""
    return listener({"input_values": np.ones((1, 160) if broken else 160, "float32")})


@fault("weights-not-contiguous", "classifier.weight", fixable=True)
def transposed_weights(broken):
    """ghmagazine/llm-book#46"""
    model = Wrapped()
    model.body.classifier.weight.data = torch.randn(16, 2).T if broken else torch.randn(2, 16)
    return tiny.classifier(model=model, args={"optim": "adamw_torch"})


@fault("output-cannot-be-gathered", "DynamicCache", "ignore_keys_for_eval")
def cache_among_the_outputs(broken):
    """huggingface/transformers#30631"""
    return tiny.classifier(
        model=Wrapped({"memory": hf.DynamicCache()} if broken else {}), compute_metrics=tiny.accuracy
    )


@fault("output-cannot-be-gathered", "NoneType")
def none_among_the_outputs(broken):
    """WeiNyn/DIETClassifier-pytorch#5"""
    return tiny.classifier(model=Wrapped({"attentions": None} if broken else {}), compute_metrics=tiny.accuracy)


@fault("token-out-of-range", "row 50", "int16")
def ids_that_overflowed(broken):
    """shoarora/transformers-trainers#12"""
    rows = tiny.labelled_rows()
    rows[50]["input_ids"][1] = -28619 if broken else 5
    return tiny.classifier(train_dataset=rows)


@fault("loss-not-one-number", "[8]")
def loss_without_a_mean(broken):
    """descriptinc/descript-audio-codec#61"""
    return tiny.classifier(model=Wrapped(reduction="none" if broken else "mean"))


test_public_report = fault.test()
