"""These run only where there is a GPU."""

import pytest
import tiny
import torch
import transformers as hf

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", [{}, {"fp16": True}])
def test_no_trace_on_the_gpu(precision):
    def weights(checked):
        hf.set_seed(0, deterministic=True)
        trainer = tiny.classifier(args=precision)
        if checked:
            tiny.passes(trainer, ignore="data-parallel")
        trainer.train()
        return tiny.fingerprint(trainer)["weights"], torch.cuda.get_rng_state().tolist()

    assert weights(True) == weights(False)


def test_a_bad_label_does_not_ruin_the_context():
    report = tiny.check(tiny.classifier(train_dataset=tiny.labelled(classes=3)), ignore="data-parallel")
    tiny.only(report, "label-out-of-range")
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_memory_is_given_back_after_running_out():
    class Greedy(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            kept = torch.empty(2**28, device="cuda")
            return torch.empty(2**45, device="cuda").sum() + kept.sum()

    trainer = tiny.classifier(Greedy, {"eval_strategy": "no"})
    before = torch.cuda.memory_allocated()
    tiny.only(tiny.check(trainer, ignore="data-parallel"), "out-of-memory")
    assert torch.cuda.memory_allocated() < before + 2**27


def test_the_report_shows_the_gpu_and_its_peak():
    summary = tiny.check(tiny.classifier()).panels[0].summary
    assert "optimizer cuda:0" in summary and "peak" in summary
